"""Time per training step for `fit` and for other ways to train the same network, and then what each feature costs.

Everyone trains the same ReLU network with cross-entropy and AdamW, at the same precision. Our result is checked against
autograd's before it is timed. The contenders take turns, and each figure is a median over all turns. Without a choice
of work, everything that suits the device is run.
"""

import argparse
import math
import random
import statistics
from dataclasses import replace

import torch
from bench.contest import Result, call, checked_engine, contenders_for, contest, product_rate, start_processes
from bench.work import WORKLOADS, Work

from mlp_torch.runtime import resolve_device

FEATURES = ("options", "modules", "losses", "lightning", "fit", "commands")
EPOCH_FLOPS = 2e10  # on a CPU, larger steps get fewer to an epoch


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[], help="named shapes")
    parser.add_argument("--sizes", nargs="+", type=int, help="any other shape: the input, hidden and output widths")
    parser.add_argument("--batch-size", type=int, default=128, help="with --sizes")
    parser.add_argument("--random", type=int, default=0, metavar="N", help="draw that many shapes")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of those; by default a fresh one")
    parser.add_argument("--members", type=int, default=1, help="networks trained at once")
    parser.add_argument("--steps", type=int, default=Work.steps, help="in an epoch")
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=[], help="time these features")
    parser.add_argument(
        "--peers", nargs="+", default=[""], metavar="WORD", help="only the peers with one in their name"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--precision", choices=("tf32", "float32"), default="tf32", help="of products on a GPU")
    parser.add_argument("--turns", type=int, default=4, help="the first finds how many epochs fill a timed stretch")
    parser.add_argument("--chart", help="save the results as a .png or .svg")
    options = parser.parse_args()
    try:
        options.device = str(resolve_device(options.device))
        Work(tuple(options.sizes or (1, 1)), 1).model()
    except ValueError as error:
        parser.error(str(error))
    if min(options.batch_size, options.members, options.steps, options.turns) < 1:
        parser.error("--batch-size, --members, --steps and --turns must be at least 1")
    return options


def chosen_work(options: argparse.Namespace) -> dict[str, Work]:
    everything = not (options.workloads or options.sizes or options.random or options.features)
    chance = random.Random(options.seed)
    works = {name: WORKLOADS[name] for name in (WORKLOADS if everything else options.workloads)}
    works |= {"yours": Work(tuple(options.sizes), options.batch_size)} if options.sizes else {}
    works |= {f"random {n + 1}": Work.drawn(chance) for n in range(6 if everything else options.random)}
    common = {"members": options.members, "device": options.device, "precision": options.precision}
    common["steps"] = options.steps
    works = {name: replace(work, **common) for name, work in works.items()}
    if everything:
        options.features = FEATURES
    if options.device == "cpu":
        return {name: replace(w, steps=max(1, min(w.steps, round(EPOCH_FLOPS / w.flops)))) for name, w in works.items()}
    if everything:
        works |= {f"{name}, float32": replace(w, precision="float32") for name, w in works.items() if "random" in name}
        works |= {f"{name} × 32": replace(works[name], members=32) for name in ("small", "table", "image")}
    return works


def race(name: str, work: Work, options: argparse.Namespace) -> dict[str, Result]:
    peers, ours = contenders_for(work)
    peers = {peer: each for peer, each in peers.items() if any(word.lower() in peer.lower() for word in options.peers)}
    start_processes(peers | ours)
    engine, floor = call("fit", checked_engine, work), work.flops / call("fit", product_rate, work) * 1e6
    outcomes = contest(work, peers | ours, 1 if work.steps == 1 and work.flops > 5 * EPOCH_FLOPS else options.turns)
    results = {contender: found for contender, found in outcomes.items() if isinstance(found, Result)}
    if "fit" not in results:
        raise SystemExit(outcomes["fit"])
    print(
        f"\n{name}: {work}; fit takes the {engine} engine\n{'':<28}{'µs per step':>14}{'over ours':>11}{'peak MB':>9}"
    )
    for contender, found in (outcomes | {"dense products' floor": Result(floor, math.nan)}).items():
        if isinstance(found, str):
            print(f"  {contender:<26}  did not run ({found})")
        else:
            ratio, memory = (
                found.microseconds / results["fit"].microseconds,
                f"{found.megabytes:,.0f}".replace("nan", ""),
            )
            print(f"  {contender:<26}{found.microseconds:>14,.1f}{ratio:>10.2f}x{memory:>9}", flush=True)
    return results


def lead(results: dict[str, Result]) -> float:
    """The fastest peer's time over ours."""
    peers = [found.microseconds for name, found in results.items() if not name.startswith("fit")]
    return min(peers, default=math.nan) / results["fit"].microseconds


def main() -> None:
    options = parse()
    works, cpu = chosen_work(options), torch.cpu.get_capabilities().get("cpu_name", "CPU")
    machine = f"{cpu}, {torch.get_num_threads()} threads, float32"
    if options.device != "cpu":
        machine = f"{torch.cuda.get_device_name(options.device)}, {options.precision}"
    print(f"torch {torch.__version__} on {machine}; seed {options.seed}")
    results = {name: race(name, work, options) for name, work in works.items()}
    drawn = {name: lead(each) for name, each in results.items() if name.startswith("random")}
    for precision in dict.fromkeys(works[name].precision for name in drawn):
        leads = [ratio for name, ratio in drawn.items() if works[name].precision == precision]
        mean, where = statistics.geometric_mean(leads), f" in {precision}" * (options.device != "cpu")
        print(
            f"\nrandom shapes{where}, the fastest peer over ours: geometric mean {mean:.2f}x, least {min(leads):.2f}x"
        )
    if options.chart and results:
        from bench.chart import save_chart

        save_chart(options.chart, {str(works[name]): each for name, each in results.items()}, machine)
    if options.features:
        from bench.features import report  # which imports Lightning

        report(Work((), 0, device=options.device, precision=options.precision), options.turns, options.features)


if __name__ == "__main__":
    main()
