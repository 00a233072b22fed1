from pathlib import Path

from svcr.ablation.source_digest import hash_reachable_source

ORIGINAL = {"main.py": "from pkg.a import f\nx = f()", "a.py": "def f():\n    return 1", "unused.py": "y = 1"}


def hash_package(name, files):
    for relative_path, source in files.items():
        path = Path(name, "pkg", relative_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return hash_reachable_source(Path(name, "pkg"), ["pkg.main"])


def test_digest_follows_the_reachable_code_and_not_its_location():
    expected = hash_package("original", ORIGINAL)
    moved = {"main.py": "from pkg.sub.z import f\nx = f()", "sub/z.py": 'def f():\n    "Doc."\n    return 1  # note'}
    assert hash_package("moved", moved) == expected
    assert hash_package("merged", {"main.py": "def f():\n    return 1\nx = f()"}) == expected
    assert hash_package("edited", ORIGINAL | {"a.py": "def f():\n    return 2"}) != expected
