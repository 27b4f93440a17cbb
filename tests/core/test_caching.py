from jaxcal.core.caching import BoundedCache


def test_a_full_cache_drops_only_its_oldest_value():
    cache = BoundedCache(2)
    assert [cache.get(key, lambda: False) for key in "abc"] == [False] * 3
    assert [cache.get(key, lambda: True) for key in "bca"] == [False, False, True]
