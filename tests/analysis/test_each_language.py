from dataclasses import replace

from paddle_trainer.analysis.summary import summarize, summarize_in_each_language
from paddle_trainer.language import LANGUAGES, speaking
from paddle_trainer.trace.reader import find_run
from paddle_trainer.trace.stored_words import NO_LINES_IN_LONG_PASS, note_of
from tests.report import runs


def test_one_reading_gives_the_summary_of_each_language(tmp_path):
    failing = [note_of("lines", NO_LINES_IN_LONG_PASS), *runs.unfinished(runs.training(), "out_of_memory")]
    runs.write(tmp_path, failing, rank=0, world_size=2)
    runs.write(tmp_path, rank=1, world_size=2)
    traces, read = find_run(tmp_path), []
    summaries = summarize_in_each_language(replace(trace, on_read=read.append) for trace in traces)

    assert sum(read) == sum(trace.size for trace in traces)
    for language in LANGUAGES:
        with speaking(language):
            assert summaries[language] == summarize(tmp_path)
    english, chinese = summaries["en"], summaries["zh"]
    assert english.findings[0].message != chinese.findings[0].message and english.notes != chinese.notes
