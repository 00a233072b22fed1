import os
import subprocess
import sys


def test_download_accepts_very_large_etag_timeout(tmp_path):
    """A timeout of 2**31 seconds overflows in httpcore when a download thread opens a connection."""
    script = """
from svcr.hub import download_snapshot
print(*sorted(path.name for path in download_snapshot("facebook/dinov2-small", None, ["*.json"]).iterdir()))
"""
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": str(2**31)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["config.json", "preprocessor_config.json"], result.stderr
