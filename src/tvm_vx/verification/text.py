"""What `verify` found, as text for a terminal."""

from tvm_vx.tasks import best_class
from tvm_vx.terminal import print_table, printable
from tvm_vx.verification.result import Verification


def _print_parts(result: Verification) -> None:
    parts = [(output, part) for output in result.outputs for part in output.parts]
    columns: dict[str, list[object]] = {
        "output": [output.name for output, _ in parts],
        "part": [part.name for _, part in parts],
        "SQNR dB": [part.sqnr_db for _, part in parts],
        "source's own dB": [part.source_db for _, part in parts],
        "flipped": [part.decisions and f"{part.flipped:,} of {part.decisions:,}" for _, part in parts],
        "largest error": [f"{output.largest_error:.3g}" if part is output.parts[0] else "" for output, part in parts],
    }
    shown = {header: cells for header, cells in columns.items() if any(cell is not None for cell in cells)}
    if parts:
        print_table(list(shown), zip(*shown.values()))


def _judged(result: Verification) -> str:
    return (
        "detections" if result.detections else {"mask": "masks", "pose": "key points"}.get(result.task_name, "classes")
    )


def _verdict(result: Verification) -> str:
    check, target = result.layer_check, f"{result.min_sqnr:g} dB"
    if result.passed and check and check.unrounded:
        return (
            f"PASS: what is below its floor is so by {result.runtime}'s own rounding of activations. Against the same "
            "model without that rounding, everything reaches its floor"
        )
    if result.passed and check:
        return (
            f"PASS: what is below its floor is about as close as {result.runtime}'s kernel sets are to each other, "
            f"and all {check.checked} layers are right"
        )
    if result.passed and (scores := result.all_scores):
        found = (
            f"{x.metric} against the source's {_judged(result)} is {x.score:.3f}, and the floor is {x.floor}"
            for x in scores
        )
        return f"PASS: {'; '.join(found)}"
    for low in (each for each in result.all_scores if not each.passed):
        said = f"FAIL: {low.metric} against the source's {_judged(result)} is {low.score:.3f}, below {low.floor}"
        shown = "--per-layer shows where" if result.task_name in best_class.NAMES else "--draw shows them"
        return f"{said}; {check.complaint}." if check else f"{said}. {shown}; --min-sqnr at compile buys accuracy."
    if (free := result.free_running) and not free.passed:
        return f"FAIL: on its own tokens, the agreement is {free.agreement:.3f}. --precision int16 buys accuracy."
    if result.passed:
        return f"PASS: every part of every output reaches {target}"
    failed = [(part, output) for output in result.outputs for part in output.parts if not part.passed]
    part, output = min(failed, key=lambda pair: pair[0].sqnr_db)
    said = f"FAIL: '{output.name}' {part.name} has {part.sqnr_db:.1f} dB, below {target}"
    return f"{said}, and {check.complaint}." if check else f"{said}. --per-layer shows where accuracy is lost."


def _findings(result: Verification) -> list[str]:
    lines, count = [], result.samples
    if result.top1:
        lines.append("Top-1: " + ", ".join(f"{name} {right}/{count}" for name, right in result.top1.items()))
    else:
        lines += [
            f"{x.metric} on your labels: package {x.package:.3f}, source {x.source:.3f}" for x in result.labelled_scores
        ]
    if same := result.agreement:
        lines.append(f"Agreement with the source: top-1 {same['top1']}/{count}, top-5 {same['top5']}/{count}")
    if free := result.free_running:
        lines.append(
            f"On {free.steps} tokens of its own: agreement {free.agreement:.3f}; the first {free.same} are equal"
        )
    if found := result.detections:
        drift = f"; scores drift by {found.score_drift:.3f}, boxes have an IoU of {found.mean_iou:.3f}" * bool(
            found.kept
        )
        own = f". {result.runtime}'s own kernel sets differ in {found.source_misses}" * (
            found.source_misses is not None
        )
        lines.append(f"Detections ({found.kind}, scoring {found.confident:.2g} or more): {found}{drift}{own}")
    for each in result.all_scores:
        if each.source_score is not None:
            lines.append(
                f"{each.metric}: {each.score:.3f}, and {each.source_score:.3f} for {result.runtime} against itself"
            )
    lines += [result.saturation] if result.saturation else []
    return lines


def summary(result: Verification) -> list[str]:
    return [*_findings(result), _verdict(result)]


def print_verification(result: Verification) -> None:
    print(f"{result.samples} sample(s) on {result.device} against {result.runtime}")
    if result.all_scores:
        print(f"Task {result.task_name}: " + ", ".join(f"{each.metric} {each.score:.3f}" for each in result.all_scores))
    _print_parts(result)
    for line in _findings(result):
        print(printable(line))
    if result.layers:
        print()
        print_table(
            ["layer", "op", "own dB", "accumulated dB"],
            ([each.name, each.op, each.own_db, each.accumulated_db] for each in result.layers),
        )
    if found := result.first_departure:
        where = f"'{found.name}' ({found.op}), by {found.steps:g} steps of {found.format}"
        print(printable(f"The simulator first leaves the twin at {where}."))
    elif result.layers and result.device == "sim":
        print("The simulator follows the twin at every layer.")
    print(printable(_verdict(result)))
