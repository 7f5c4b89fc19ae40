"""Text formatting of labels and answers, shared by the table, the inspector and tooltips."""

from collections.abc import Iterable
from math import isnan

from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.records import REASON_TEXTS, Label, LabelId
from dopplerlens.core.questions.prompts import QuestionAnswerPair
from dopplerlens.core.questions.records import TARGET_TEXTS, Answer, format_speed, format_speed_interval
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.formatting import UNKNOWN
from dopplerlens.core.verdicts.schema import STATUS_BY_KIND, ReviewedLabel, Verdict

STATUS_SYMBOLS = {
    "accepted": "✓",
    "rejected": "✕",
    "corrected": "✎",
    "unsure": "?",
    "stale": "!",
    "conflict": "!",
}


def format_label_name(label: Label) -> str:
    """Return a short display name, such as "front left #12" for row 12 of a RADAR_FRONT_LEFT sweep."""
    key = LabelId.from_string(label.id).key
    if label.source == "radar":
        radar, _, row = key.rpartition(":")
        return f"{radar.removeprefix('RADAR_').lower().replace('_', ' ')} #{row}"
    return {"ego": "ego speed", "boxes": f"box {key[:6]}", "manual": "added"}[label.source]


def format_status(row: ReviewedLabel) -> str:
    if row.status != "unreviewed":
        return f"{STATUS_SYMBOLS[row.status]} {row.status}"
    if row.label.kept:
        return "kept"
    return f"filtered: {row.label.reason.replace('_', ' ')}" if row.label.reason else "unknown"


def format_label_values(label: Label) -> str:
    if label.source == "ego":
        return f"{format_speed(label.ego_speed_mps, signed=False)} m/s"
    ground_text = format_speed(label.radial_ground_mps)
    relative_text = format_speed(label.radial_relative_mps)
    return f"{label.motion or 'motion unknown'}, {ground_text} m/s over ground, {relative_text}\xa0relative"


def format_filter_result(label: Label) -> str:
    if label.reason:
        return f"Filtered out: {REASON_TEXTS[label.reason]}."
    if label.source in ("ego", "manual"):
        return ""
    return "Kept." if label.confidence is None else f"Kept, with confidence {label.confidence:.2f}."


def format_pairs(pairs: Iterable[QuestionAnswerPair]) -> str:
    return "\n\n".join(f"{pair.question}\n→ {pair.answer}" for pair in pairs)


def format_depth(label: Label) -> str:
    return UNKNOWN if label.depth_m is None else f"{label.depth_m:.1f}"


def format_fraction(fractions: Floats | None, index: int) -> str:
    """Format `fractions[index]`, or return `UNKNOWN` if `fractions` is None or the value is NaN."""
    return UNKNOWN if fractions is None or isnan(fractions[index]) else f"{fractions[index]:.2f}"


def format_verdict(verdict: Verdict) -> str:
    description = verdict.reason or "undo" if verdict.kind == "undo" else STATUS_BY_KIND[verdict.kind]
    if verdict.kind == "correct":
        description += f" to {format_speed(verdict.speed_mps)} m/s {verdict.motion or ''}".rstrip()
    elif verdict.kind == "reject" and verdict.reason:
        description += f" as {verdict.reason}"
    timestamp = verdict.time[:16].replace("T", " ")
    return f"{verdict.reviewer}, {timestamp} UTC: {description}" + f" “{verdict.note}”" * bool(verdict.note)


def format_dense_prediction(answer: Answer, target: VelocityFrame) -> str:
    """Format one pixel of a per-pixel model's output as a line, in the velocity frame `target`."""
    text = f"Model: {answer.motion}, {format_speed(answer.get_radial_mps(target))} m/s {TARGET_TEXTS[target]}"
    if not answer.evidence["supervised"]:
        return f"{text}. Outside the trained image region."
    return (
        f"{text} (90%: {format_speed_interval(answer.radial_interval_mps)})"
        if answer.radial_interval_mps
        else text
    )


def format_answer_speed(answer: Answer) -> str:
    """Format the speed over ground with its standard deviation, such as "6.8 ±0.3"."""
    if answer.speed_mps is None:
        return UNKNOWN
    std_text = "" if answer.velocity_std_mps is None else f" ±{answer.velocity_std_mps:.1f}"
    return f"{answer.speed_mps:.1f}{std_text}"


def format_answer_summary(answer: Answer, target: VelocityFrame) -> str:
    """Format the speed, or else the motion, and the radial velocity in `target`; "" if all are unknown."""
    has_speed = answer.speed_mps is not None and answer.motion != "stationary"
    radial_mps = answer.get_radial_mps(target)
    radial_text = "" if radial_mps is None else f"radial {format_speed(radial_mps)}"
    parts = [f"{format_answer_speed(answer)} m/s" if has_speed else answer.motion, radial_text]
    return ", ".join(filter(None, parts)) + " m/s" * (bool(radial_text) and not has_speed)


def format_uncertainty(answer: Answer) -> str:
    lines = []
    if answer.moving_probability is not None:
        lines.append(f"Moving probability: {answer.moving_probability:.0%}")
    if answer.radial_interval_mps:
        lines.append(f"Radial, 90%: {format_speed_interval(answer.radial_interval_mps)}")
    if answer.ego_interval_mps:
        lines.append(f"Ego, 90%: {format_speed_interval(answer.ego_interval_mps, signed=False)}")
    return "\n".join(lines)
