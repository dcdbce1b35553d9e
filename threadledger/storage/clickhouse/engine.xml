<!-- The embedded ClickHouse shares its process, and usually a small machine, with the receiver. -->
<clickhouse>
    <background_pool_size>2</background_pool_size>
    <background_merges_mutations_concurrency_ratio>16</background_merges_mutations_concurrency_ratio>
    <background_schedule_pool_size>4</background_schedule_pool_size>
    <background_common_pool_size>2</background_common_pool_size>
    <background_move_pool_size>1</background_move_pool_size>
    <background_fetches_pool_size>1</background_fetches_pool_size>
    <!-- Inserts and completed merges trigger a table's background task. Otherwise it polls with exponential backoff. -->
    <background_processing_pool_task_sleep_seconds_when_no_work_multiplier>2</background_processing_pool_task_sleep_seconds_when_no_work_multiplier>
    <background_streaming_processing_pool_thread_sleep_seconds_if_nothing_to_do>600</background_streaming_processing_pool_thread_sleep_seconds_if_nothing_to_do>
    <memory_worker_period_ms>1000</memory_worker_period_ms>
    <mark_cache_size>67108864</mark_cache_size>
    <index_mark_cache_size>16777216</index_mark_cache_size>
    <uncompressed_cache_size>0</uncompressed_cache_size>
    <database_atomic_delay_before_drop_table_sec>0</database_atomic_delay_before_drop_table_sec>
    <merge_tree>
        <auto_statistics_types></auto_statistics_types>
        <!-- Packed parts would save fsyncs, but a packed part truncated by a failed write still loads. See embedded.py. -->
        <min_bytes_for_full_part_storage>0</min_bytes_for_full_part_storage>
        <enable_adaptive_codec_selection>0</enable_adaptive_codec_selection>
        <!-- A table must load regardless of the size of the broken parts from a failed merge. See embedded.py. -->
        <max_suspicious_broken_parts_bytes>1099511627776</max_suspicious_broken_parts_bytes>
    </merge_tree>
</clickhouse>
