"""Turns the record of a run's calls into the summary's figures."""

from msgspec.structs import asdict

from paddle_trainer.analysis.figures import CallSeconds, HighestPeak, PredictorFigures, SizeFigures
from paddle_trainer.analysis.usual_shapes import times_the_usual
from paddle_trainer.trace.records import Predictor, TopCall
from paddle_trainer.units import SECOND


def predictor_figures(predictor: Predictor) -> PredictorFigures:
    peak, spread = predictor.peak, None
    if predictor.spread:
        spread = CallSeconds(**{name: time / SECOND for name, time in asdict(predictor.spread).items()})
    return PredictorFigures(
        name=predictor.name,
        kind="layer" if predictor.is_layer else "inference",
        device=predictor.device,
        calls=predictor.calls,
        overlapped_calls=predictor.overlapped,
        failed_calls=predictor.failed,
        distinct_shapes=predictor.distinct_shapes,
        distinct_shapes_exact=not predictor.has_more_shapes,
        usual_shapes=list(predictor.usual_shapes),
        seconds=predictor.wall / SECOND,
        call_seconds=spread,
        peak_bytes=peak.bytes if peak else None,
        peak_call=peak.number if peak else None,
        peak_shapes=list(peak.shapes) if peak else None,
        peak_rss_bytes=peak.rss if peak else None,
        peak_times_usual=round(times_the_usual(predictor.unusual), 1) if predictor.unusual else None,
        by_input_size=[
            SizeFigures(elements=call.elements, shape=call.shape, call=call.number, bytes=call.bytes)
            for call in predictor.by_size
        ],
        buffer_bytes=predictor.buffers,
    )


def name_call_behind_peak(peak: HighestPeak, top: TopCall) -> None:
    """Give a service's tensor peak to the call that had it, unless one between calls was higher."""
    if top.bytes >= (peak.tensor_bytes or 0):
        peak.tensor_bytes, peak.batch_shape = top.bytes, next(iter(top.call.shapes), None)
        peak.stage, peak.step, peak.phase = "test", 0, "forward"
        peak.predictor, peak.call, peak.overlaps = top.predictor, top.call.number, top.overlaps
