"""The options of glibc's malloc around model passes."""

from advhub.runtime import malloc_tuning


def test_only_the_outermost_block_restores_the_defaults(monkeypatch):
    calls = []
    monkeypatch.setattr(malloc_tuning, "_set_malloc_options", calls.append)
    with malloc_tuning.disable_malloc_trim():
        with malloc_tuning.disable_malloc_trim():
            pass
        assert calls[-1] == malloc_tuning._NO_TRIM_OPTIONS
    assert calls[-1] == malloc_tuning._DEFAULT_OPTIONS
