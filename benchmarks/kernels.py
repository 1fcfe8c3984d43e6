"""Pack and unpack against a copy's bandwidth, and one feed-forward block against the compiled dense one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal
from unittest import mock

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

import bitsparse
from benchmarks import blocks, compiling, footprint, packers, plot, timer
from benchmarks.record import Record, own_device
from bitsparse.blocks import core
from bitsparse.kernels import choice, kernels_for
from bitsparse.kernels.choice import kernel_path
from bitsparse.reference.hidden import Up
from bitsparse.storage.format import Tiles, new_index, new_store, tile_count
from speedrun.config import read_settings, setting
from speedrun.errors import Refusal, exit_on_refusal

Dtype = Literal["bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2"]
BLOCK_ARMS = "dense", "checkpoint", "one_tensor", "bitsparse", "bitsparse_signpacked", "bitsparse_empty_arena"
_WARM_UP_ROWS = 8192  # few, yet enough to take the kernels that more rows take


@dataclass(frozen=True)
class Settings(compiling.Settings):
    rows: int = setting(65536, "rows of the matrix that is packed", least=1)
    columns: int = setting(3072, "its columns, a multiple of 8", least=8)
    densities: tuple[float, ...] = setting((0.18, 0.5), "its nonzero shares")
    dtypes: tuple[Dtype, ...] = setting(("bfloat16",), "its types; the other ways to pack are measured in bfloat16")
    blocks: tuple[tuple[int, int, int, int], ...] = setting(
        ((65536, 768, 3072, 2),), "each block's rows, width, hidden width and biases: 1 for the up bias, 2 for both"
    )
    path_rows: tuple[int, ...] = setting((), "rows at which each block is also timed on either Hopper path")
    block_nonzero: float = setting(0.18, "nonzero share of the blocks' activations", least=0.001, most=0.999)
    held_processors: int = setting(16, "processors that another kernel holds while a matmul is timed", least=1)
    repeats: int = setting(15, "timed rounds; plain PyTorch and CSR get a fifth of them", least=1)
    out_dir: str = setting("records/kernels", "folder of the record")

    def __post_init__(self) -> None:
        if self.columns % 8:
            raise Refusal(f"columns {self.columns} is not a multiple of 8; try --columns {self.columns // 8 * 8}")
        if not all(0 <= density <= 1 for density in self.densities):
            raise Refusal(f"densities is {list(self.densities)}; each must be from 0 to 1")
        if any(rows < 1 for rows in self.path_rows):
            raise Refusal(f"path_rows is {list(self.path_rows)}; each must be at least 1")
        if any(min(block) < 1 or block[3] > 2 for block in self.blocks):
            raise Refusal("each of blocks must be [rows, width, hidden, biases], all above 0, with 1 or 2 biases")


def tile_packers(matrix: torch.Tensor) -> dict[str, tuple[str, Callable[[], packers.Packer]]]:
    """By arm: the name of its kernels, and how to make it."""
    columns = matrix.size(1)
    path = kernel_path(1, columns, columns, matrix.dtype, matrix.device)  # a single row is never fused
    backends = {"bitsparse": (path, kernels_for(matrix))}
    if path == "hopper-tiles" and matrix.dtype == torch.bfloat16:
        from bitsparse.kernels import portable

        backends["portable"] = "portable-tiles", portable
    return {
        arm + "_signpacked" * signs: (name, partial(packers.tiled, matrix, backend, signs))
        for arm, (name, backend) in backends.items()
        for signs in (False, True)
    }


def measure_packing(settings: Settings, dtype: Dtype, density: float, baselines: bool) -> list[plot.Row]:
    device = own_device()
    torch.manual_seed(0)  # the baselines get the same matrix
    matrix = packers.sparse_matrix(settings.rows, settings.columns, density, getattr(torch, dtype), device)
    makers = tile_packers(matrix)
    if baselines:
        makers = {"pytorch": ("", partial(packers.plain_pytorch, matrix)), "csr": ("", partial(packers.csr, matrix))}
    made, copy = {arm: make() for arm, (_, make) in makers.items()}, torch.empty_like(matrix)
    exact = {arm: torch.equal(packers.bits(packer.unpack()), packers.bits(matrix)) for arm, packer in made.items()}

    runs: dict[tuple[str, str], Callable[[], object]] = {("copy", "copy"): lambda: copy.copy_(matrix)}
    runs |= {(arm, kind): getattr(packer, kind) for arm, packer in made.items() for kind in ("pack", "unpack")}

    def before(name: tuple[str, str]) -> None:
        if name[1] == "pack":
            made[name[0]].before_pack()

    repeats = max(1, settings.repeats // 5) if baselines else settings.repeats
    times = timer.in_turns(runs, device, repeats, before=before, head_start=True)
    copy_ms, rows = times.pop(("copy", "copy"))["ms"], []
    for (arm, kind), time in times.items():
        stored = made[arm].stored_bytes
        share = (matrix.nbytes + stored) / time["ms"] / (2 * matrix.nbytes / copy_ms)
        row = {"arm": arm, "kind": kind, "dtype": dtype, "density": density, **time, "copy_ms": copy_ms}
        row |= {"share_of_copy": share, "dense_bytes": matrix.nbytes, "stored_bytes": stored, "exact": exact[arm]}
        if arm.endswith("_signpacked"):
            row["ratio_to_unsigned"] = time["ms"] / times[arm.removesuffix("_signpacked"), kind]["ms"]
        rows.append(row | ({} if baselines else {"kernel_path": makers[arm][0]}))
    return rows


def block_passes(
    settings: Settings, block: tuple[int, int, int, int], arms: Sequence[str]
) -> tuple[dict[str, Callable[[], Any]], dict[str, bitsparse.Arena], float]:
    """Each arm's forward and backward on the same tensors, the arenas, and the nonzero share."""
    (rows, width, hidden, biases), device = block, own_device()
    x, dy = blocks.normal(rows, width, device=device).requires_grad_(), blocks.normal(rows, width, device=device)
    weights = blocks.random_weights(width, hidden, settings.block_nonzero, device, down_bias=biases == 2)
    room = blocks.roomy_bytes(rows, hidden, settings.block_nonzero)
    arenas = {arm: bitsparse.Arena(0 if "empty" in arm else room, device) for arm in arms if "bitsparse" in arm}

    def run(function: blocks.Block, *arena: bitsparse.Arena) -> tuple[torch.Tensor, ...]:
        leaves = [tensor for tensor in (x, *weights) if tensor is not None]
        return torch.autograd.grad(function(x, *weights, "relu2", *arena), leaves, dy)

    passes: dict[str, Callable[[], Any]] = {}
    for arm in arms:
        compiled = settings.compile and blocks.needs_compiler(arm)
        function = compiling.static(blocks.BLOCKS[arm]) if compiled else blocks.BLOCKS[arm]
        passes[arm] = partial(run, function, *([arenas[arm]] if arm in arenas else []))
    return passes, arenas, blocks.nonzero_share(x, weights)


def measure_block(settings: Settings, block: tuple[int, int, int, int]) -> list[plot.Row]:
    device = own_device()
    passes, arenas, nonzero = block_passes(settings, block, BLOCK_ARMS)
    compiling.make_room_to_tune(device)
    wanted = passes["dense"]()
    errors = {arm: blocks.gradient_error(run(), wanted) for arm, run in passes.items()}

    def reset(arm: str) -> None:  # off the clock, since a model does it once for all its blocks
        if arm in arenas:
            arenas[arm].reset()

    times, rows = timer.in_turns(passes, device, settings.repeats, before=reset, head_start=True), []
    for arm, time in times.items():
        row = {"arm": arm, **block_row(block), **time, "nonzero": nonzero, "gradient_error": errors[arm]}
        row |= {f"ratio_to_{baseline}": time["ms"] / times[baseline]["ms"] for baseline in ("dense", "checkpoint")}
        if not blocks.needs_compiler(arm):
            row["kernel_path"] = kernel_path(*block[:3], torch.bfloat16, device)
        rows.append(row | footprint.arena_use(arenas.get(arm)))
    return rows


def measure_paths(settings: Settings, block: tuple[int, int, int, int]) -> list[plot.Row]:
    """The block with fusing forced on and off: what the library's choice between them rests on."""
    device, (passes, arenas, _) = own_device(), block_passes(settings, block, ["bitsparse"])

    def forced(fused: bool) -> str:
        with mock.patch.object(choice, "_fusing_pays", lambda *sizes: fused):
            passes["bitsparse"]()
            return kernel_path(*block[:3], torch.bfloat16, device)

    paths = {forced(fused): partial(forced, fused) for fused in (False, True)}
    chosen = kernel_path(*block[:3], torch.bfloat16, device)
    times = timer.in_turns(
        paths, device, settings.repeats, before=lambda _: arenas["bitsparse"].reset(), head_start=True
    )
    return [
        {"arm": path, **block_row(block), "kind": "path", "chosen": path == chosen, **time}
        for path, time in times.items()
    ]


def measure_sharing(settings: Settings, block: tuple[int, int, int, int]) -> list[plot.Row]:
    """The up projection alone, and while another kernel holds some processors, as NCCL's all-reduce does."""
    (rows, width, hidden, _), device = block, own_device()
    if kernel_path(rows, width, hidden, torch.bfloat16, device) != "hopper-fused":
        return []
    from benchmarks.holding import hold

    w_up, _, b_up, _ = blocks.random_weights(width, hidden, settings.block_nonzero, device, down_bias=False)
    up = Up(blocks.normal(rows, width, device=device), w_up.detach(), None if b_up is None else b_up.detach())
    store = new_store(blocks.roomy_bytes(rows, hidden, settings.block_nonzero) // 16 * 16, device)
    tiles = Tiles(*new_index(tile_count(rows, hidden), up.x), store, False)
    arms = {"bitsparse": partial(core.up_and_pack, up, tiles, True), "cublas": partial(F.linear, *up)}
    runs = {(arm, held): run for arm, run in arms.items() for held in (0, settings.held_processors)}

    def timed(run: Callable[[], object], held: int) -> float:
        store.counters.zero_()
        return timer.time_ms(run, device, head_start=True, meanwhile=partial(hold, held))

    rounds = [{name: timed(run, name[1]) for name, run in runs.items()} for _ in range(1 + settings.repeats)]
    times = {name: timer.summary([each[name] for each in rounds[1:]]) for name in runs}
    return [
        {"arm": arm, **block_row(block), "kind": "sharing", "held_processors": held, **time}
        | {"ratio_to_alone": time["ms"] / times[arm, 0]["ms"]}
        for (arm, held), time in times.items()
    ]


def block_row(block: tuple[int, int, int, int]) -> plot.Row:
    return {"kind": "block", **dict(zip(("rows", "width", "hidden", "biases"), block, strict=True))}


def compile_packers(settings: Settings, dtype: Dtype, signs: bool) -> None:
    matrix = packers.sparse_matrix(min(settings.rows, 1024), settings.columns, 0.5, getattr(torch, dtype), own_device())
    for arm, (_, make) in tile_packers(matrix).items():
        if arm.endswith("_signpacked") == signs:
            make().unpack()


def compile_block(settings: Settings, block: tuple[int, int, int, int], arm: str) -> None:
    if not blocks.needs_compiler(arm):
        block = min(block[0], _WARM_UP_ROWS), *block[1:]
    compiling.without_running(block_passes(settings, block, [arm])[0][arm])


def compile_jobs(settings: Settings) -> dict[str, Callable[[], None]]:
    jobs: dict[str, Callable[[], None]] = {}
    for arm in BLOCK_ARMS[:-1]:
        jobs |= {f"{arm} {block}": partial(compile_block, settings, block, arm) for block in settings.blocks}
    for block in settings.blocks if settings.path_rows else ():
        jobs[f"unfused {block}"] = partial(compile_block, settings, (64, *block[1:]), "bitsparse")
    for dtype in settings.dtypes:
        jobs[dtype] = partial(compile_packers, settings, dtype, False)
        jobs[f"{dtype}, sign-packed"] = partial(compile_packers, settings, dtype, True)
    return jobs


def draw(results: plot.Results) -> Figure:
    settings, rows = results["settings"], results["rows"]
    title = f"Packing a {settings['rows']:,} × {settings['columns']:,} matrix (dashed: sign-packed), and one block"
    figure, panels = plot.panels(results, title, 3, 2 + -(-len(settings["blocks"]) // 3))
    shown = [
        row | {"percent": 100 * row["share_of_copy"], "stored": 100 * row["stored_bytes"] / row["dense_bytes"]}
        for row in rows
        if "share_of_copy" in row
    ]
    colors = {"portable": "#e69f00", "pytorch": "#d55e00", "csr": "#009e73"}
    colors |= {"float16": "#e69f00", "float32": "#d55e00", "float8_e4m3fn": "#009e73", "float8_e5m2": "#cc79a7"}

    def looks(arm: str) -> dict[str, Any]:
        plain = arm.removesuffix("_signpacked")
        dashed = {} if arm == plain else {"linestyle": "--", "label": None}
        return {"color": colors.get(plain, "#0072b2"), "marker": ".", **dashed}

    by_type = [row | {"arm": row["arm"].replace("bitsparse", row["dtype"])} for row in shown if "bitsp" in row["arm"]]
    for first, own, what in ((0, plot.select(shown, dtype="bfloat16"), "bfloat16"), (3, by_type, "BitSparse by type")):
        for at, (kind, y) in enumerate((("pack", "percent"), ("unpack", "percent"), ("pack", "stored")), first):
            title, label = (kind.title(), "% of a copy's bandwidth") if y == "percent" else ("Stored", "% of dense")
            labels = {"title": f"{title}, {what}", "xlabel": "nonzero share", "ylabel": label}
            plot.lines(panels[at], plot.select(own, kind=kind), "density", y, looks, **labels)
            panels[at].set_ylim(0, max(105, panels[at].get_ylim()[1]) if y == "percent" else 130)
    for axes, block in zip(panels[6:], settings["blocks"], strict=False):
        title = "{:,} × {:,} × {:,}, forward and backward, ms".format(*block)
        plot.bars(axes, plot.select(rows, **block_row(block)), "ms", title, 2, "dense")
        axes.title.set_fontsize(10)
    for axes in panels[6 + len(settings["blocks"]) :]:
        axes.remove()
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_refusal(), compiling.configured():
        settings = read_settings(Settings, argv)
        if settings.compile_only:
            compiling.ahead(compile_jobs(settings), settings)
            return
        with Record("kernels", settings, draw, argv) as record:
            compiling.ahead(compile_jobs(settings), settings)
            torch.manual_seed(0)
            groups = [
                ({"arm": "all", **block_row(block)}, partial(measure_block, settings, block))
                for block in settings.blocks
            ]
            for block in settings.blocks:
                what = {"arm": "all", **block_row(block), "kind": "sharing"}
                groups.append((what, partial(measure_sharing, settings, block)))
            for block in [(rows, *block[1:]) for block in settings.blocks for rows in settings.path_rows]:
                what = {"arm": "all", **block_row(block), "kind": "path"}
                groups.append((what, partial(measure_paths, settings, block)))
            for dtype, arm in [*((dtype, "bitsparse") for dtype in settings.dtypes), ("bfloat16", "pytorch and csr")]:
                for density in settings.densities:
                    what = {"arm": arm, "kind": "pack", "dtype": dtype, "density": density}
                    groups.append((what, partial(measure_packing, settings, dtype, density, arm != "bitsparse")))
            for what, measure in groups:
                found = record.attempt(measure)
                for row in found if isinstance(found, list) else [what | found]:
                    record.add(row)
            if wrong := sorted({f"{row['arm']} in {row['dtype']}" for row in plot.select(record.rows, exact=False)}):
                raise RuntimeError(f"unpack did not return the bits that were packed: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
