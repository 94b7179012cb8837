from paddle_trainer.log import harmless


def test_a_fault_of_tracing_gives_its_line_and_not_its_message(faults_only_warn, caplog):
    harmless(lambda: {}["a user's sentence"])()
    assert "KeyError at test_log.py:5" in caplog.text and "sentence" not in caplog.text
