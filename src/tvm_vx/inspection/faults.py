"""The manual's page on the driver's faults, taken from the file that the lowerings work from."""

from collections.abc import Sequence

from tvm_vx.target import chips
from tvm_vx.target.delegates import Delegate, delegates
from tvm_vx.target.faults import Fault, faults

_INTRODUCTION = """\
# Driver faults

VeriSilicon's driver gets some valid graphs wrong, often with no error. tvm-vx avoids each known fault by a rule, so a
model needs no change. A rule can explain an extra copy, a wider number format or a node on the CPU in `vxc inspect`.

Most were found on the vendor's simulator, in the SDK that `vxc sdk install` fetches, and have not been checked on
silicon. [Some](#faults-reported-on-silicon) were reported from boards. A board's driver may have others.

`vxc targets --faults` writes this page from `src/tvm_vx/target/faults.toml`.

## Surveying a new SDK or chip

In a checkout of the project:

```sh
make survey                                               # every fault on every listed chip
make survey SURVEY="--chips a733 flat-pool reductions"    # some of them
make survey SURVEY="--chips VIP9000PICO_PID0XEE"          # any chip, by its simulator id
TVM_VX_SDK=/path/to/sdk make survey                       # another SDK's simulator
```

The survey runs the small cases in `scripts/boards/fault_cases.py` without the fault's rule and with it, and compares
the results with onnxruntime or a formula. It takes about a minute for each chip, and prints a table:

| Finding | Meaning |
|---|---|
| present | Without the rule the result is wrong, or the driver crashes, hangs or logs a failure. With it, all is well |
| absent | Right both ways. A case is one small graph, so this does not prove that the rule can go |
| rule fails | Not right even with the rule |
| not reached | On this chip the case never makes the calls that the rule avoids |

It exits with 1 if a rule fails, or if a fault is present on a chip that does not follow its rule. For the latter, list
the chip in `chips.toml` if it is new, and add it to the fault's `chips` in `faults.toml`.

## The faults

A rule for "all" is also followed on a chip that is given by its simulator id. "Seen on" is where the survey finds the
fault, among the {count} chips that `vxc targets` lists.

| Fault | What the driver does | Rule | Followed on | Seen on |
|---|---|---|---|---|
"""


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _all_but(names: Sequence[str]) -> str:
    return f"All but {_listed(names)}" if names else "All"


def _seen_on(fault: Fault) -> str:
    if fault.reported_in:
        return fault.reported_in
    if fault.no_reproducer:
        return "No reproducer"
    unseen = [name for name in chips() if name not in fault.seen_on]
    return _all_but(unseen) if len(unseen) < len(fault.seen_on) else _listed(fault.seen_on)


def _row(fault: Fault) -> str:
    rule = f"{fault.rule} (kept by {fault.kept_by})" if fault.kept_by else fault.rule
    followed_on = _all_but(fault.but) if fault.chips == "all" else _listed(fault.chips)
    return f"| `{fault.name}` | {fault.symptom} | {rule} | {followed_on} | {_seen_on(fault)} |"


def _of_a_delegate(delegate: Delegate) -> list[str]:
    return [
        "",
        f"## Faults under {delegate.title}",
        "",
        delegate.faults_found.strip(),
        "",
        "| Fault | What happens | Rule |",
        "|---|---|---|",
        *(f"| `{name}` | {fault['symptom']} | {fault['rule']} |" for name, fault in delegate.faults.items()),
    ]


def faults_page() -> str:
    lines = [
        *(_row(fault) for fault in faults().values() if not fault.reported_in),
        "",
        "## Faults with no reproducer",
        "",
        "Their rules are followed, but the survey cannot tell whether a driver has them.",
        "",
        *(f"- `{fault.name}`: {fault.no_reproducer}." for fault in faults().values() if fault.no_reproducer),
        "",
        "## Faults reported on silicon",
        "",
        "These are reported, not reproduced: others saw them on boards, with the vendor's compiler. The rules give",
        "right results on the simulator. Whether they cure a board is not known.",
        "",
        "| Fault | What the chip does | Rule | Followed on | Reported on GitHub in |",
        "|---|---|---|---|---|",
        *(_row(fault) for fault in faults().values() if fault.reported_in),
        *(line for delegate in delegates().values() for line in _of_a_delegate(delegate)),
    ]
    return _INTRODUCTION.format(count=len(chips())) + "\n".join(lines) + "\n"
