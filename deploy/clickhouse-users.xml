<!-- make_secrets.py substitutes the password hashes and the grants from readers.sql at each start. -->
<clickhouse>
    <profiles>
        <reader>
            <readonly>1</readonly>
            <max_execution_time>60</max_execution_time>
            <max_memory_usage>2147483648</max_memory_usage>
            <constraints>
                <!-- Grafana's plugin sets max_execution_time in each query. -->
                <max_execution_time>
                    <changeable_in_readonly/>
                </max_execution_time>
            </constraints>
        </reader>
    </profiles>
    <users>
        <!-- The administrator, who can connect only from inside the ClickHouse container. -->
        <default replace="replace">
            <password_sha256_hex>$default</password_sha256_hex>
            <networks>
                <ip>127.0.0.1</ip>
                <ip>::1</ip>
            </networks>
            <profile>default</profile>
            <access_management>1</access_management>
        </default>
        <threadledger>
            <password_sha256_hex>$threadledger</password_sha256_hex>
            <networks>
                <ip>::/0</ip>
            </networks>
            <profile>default</profile>
            <grants>
                <query>GRANT ALL ON threadledger.*</query>
                <query>GRANT ALL ON threadledger_views.*</query>
                <query>GRANT ALL ON threadledger_content.*</query>
                <query>GRANT SELECT ON system.*</query>
            </grants>
        </threadledger>
        <grafana>
            <password_sha256_hex>$grafana</password_sha256_hex>
            <networks>
                <ip>::/0</ip>
            </networks>
            <profile>reader</profile>
            <grants>
                $totals
            </grants>
        </grafana>
    </users>
</clickhouse>
