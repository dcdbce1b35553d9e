from threadledger.storage.schema.progress import Progress


def test_stored_rows_round_trip():
    rows = {"log": 9, "@rules": 5, "@reading": 0, "@versioned": 1, "@backfill_failed": 2, "@skipped/log/3": 1}
    progress = Progress(
        offsets={"log": 9},
        config_hash=5,
        mapping_hash=0,
        skipped_pointers=frozenset([("log", 3)]),
        failed_backfill_count=2,
        has_max_version=True,
    )
    assert (Progress.from_rows(rows), progress.to_rows()) == (progress, rows)


def test_empty_progress_has_no_rows():
    assert Progress.from_rows({}).is_empty
    assert Progress().to_rows() == {}
