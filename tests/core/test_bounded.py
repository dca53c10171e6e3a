from attnhub.core.bounded import Bounded


def test_only_the_oldest_entry_is_evicted():
    table = Bounded(3)
    for key in "abcad":
        assert table.put(key, key.upper()) == key.upper()
    assert list(table.items()) == [("c", "C"), ("a", "A"), ("d", "D")]
