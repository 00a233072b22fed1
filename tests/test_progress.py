import logging
import threading

from svcr import progress


def test_redirected_stderr_logs_progress_periodically_without_updates(monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0.001)
    logged = threading.Event()

    def filter_record(record):
        if "2/3" not in record.getMessage():
            return False
        logged.set()
        return True

    monkeypatch.setattr(progress.log, "filters", [filter_record])
    thread_count = threading.active_count()
    with caplog.at_level(logging.INFO, "svcr"):
        for item in progress.track_progress("abc", "Extracting", 3, "image"):
            if item == "c":
                assert logged.wait(60)
    assert caplog.messages[0].startswith("Extracting: 2/3 [")
    assert "\r" not in capsys.readouterr().err and threading.active_count() <= thread_count


def test_progress_line_before_the_first_update_has_no_count(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0.001)
    logged = threading.Event()
    monkeypatch.setattr(progress.log, "filters", [lambda record: logged.set() or True])
    with caplog.at_level(logging.INFO, "svcr"), progress.report_progress("Extracting", 3, "image"):
        assert logged.wait(60)
    assert caplog.messages[0].startswith("Extracting: in progress [")
