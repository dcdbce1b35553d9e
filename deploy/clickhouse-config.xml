<clickhouse>
    <logger>
        <level>warning</level>
        <console>1</console>
        <log remove="1"/>
        <errorlog remove="1"/>
    </logger>

    <!-- These log tables store query text, which an erasure would not delete. -->
    <query_log remove="1"/>
    <query_thread_log remove="1"/>
    <query_views_log remove="1"/>
    <text_log remove="1"/>
    <opentelemetry_span_log remove="1"/>
    <asynchronous_insert_log remove="1"/>

    <!-- These log tables use CPU on an idle server, and their size is unbounded. -->
    <metric_log remove="1"/>
    <asynchronous_metric_log remove="1"/>
    <query_metric_log remove="1"/>
    <part_log remove="1"/>
    <trace_log remove="1"/>
    <processors_profile_log remove="1"/>

    <!-- Required by changeable_in_readonly in the reader profile. -->
    <access_control_improvements>
        <settings_constraints_replace_previous>true</settings_constraints_replace_previous>
    </access_control_improvements>

    <send_crash_reports>
        <enabled>false</enabled>
    </send_crash_reports>
</clickhouse>
