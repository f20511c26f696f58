from tests.soak.census import is_level


def test_a_slow_leak_is_told_from_a_table_that_fills_and_from_one_bad_sample():
    assert not is_level("MiB", [80 + 0.3 * minute for minute in range(30)])
    assert not is_level("descriptors", [20 + minute // 5 for minute in range(30)])
    assert is_level("MiB", [80 + 3 * min(minute, 10) for minute in range(30)])
    assert is_level("tasks", [5] * 29 + [50])
