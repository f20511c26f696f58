from kvroute_worker.recent_keys import REMEMBER_S, RecentKeys


def test_a_key_is_forgotten_once_no_repeat_of_it_can_come():
    keys = RecentKeys()
    for key, now in (("old", 0), ("recent", REMEMBER_S - 1), ("new", REMEMBER_S + 1)):
        keys.add(key, now)
    assert [key in keys for key in ("old", "recent", "new")] == [False, True, True]
