"""The slow part of starting `threadledger`. The fork server of `forked.py` imports it once."""

import threading

from threadledger.runtime import tuning

tuning.tune_process()
tuning.block_unused_imports()
with tuning.freeze_allocations():
    import chdb  # noqa: F401

    import threadledger.cli.main
    import threadledger.cli.tables
    import threadledger.runtime.wiring.api  # noqa: F401
    from threadledger.api.app import load_route_modules
    from threadledger.runtime import server, warmup

    load_route_modules()
    server.model_resolver.load_providers()
    warmup.start_pattern_compilation()

# A forked child has none of these threads, and would wait for their results indefinitely.
for thread in threading.enumerate():
    if thread.name.startswith("compile-triggers"):
        thread.join()
