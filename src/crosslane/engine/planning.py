"""From a Program and some devices to a Deployment: which plans there are, and their lanes.

The CPU runs the whole Program, and so does each other device. With each other device there are
also two mixed plans: the CPU's front and then that device, and that device and then the CPU's tail.
A model of items has none: its front is pixels, which are larger once they are floats.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from crosslane.backends import Backend, Lane
from crosslane.backends.cpu import topology
from crosslane.engine.calibration import ProfileCache, calibrate, sample_batch
from crosslane.engine.deployment import Deployment
from crosslane.engine.dispatch import ENGINE, log
from crosslane.errors import DeviceError, InputError
from crosslane.program import Program, Rows
from crosslane.program.cuts import cut, front_cut, tail_cut
from crosslane.scheduling import Cost, Plan, Profile, Shape, Stage, Station
from crosslane.scheduling.router import finish_time

# A cut through the token rows moves a matrix, not ids. Smaller batches keep its buffers small, and
# let its stages overlap.
_MAX_CUT_TOKENS = 4096
_WORTHWHILE = 0.9  # a mixed plan is kept if, at some size, it takes at most this share of the time


@dataclass(eq=False)
class _Site:
    """A Program, or a part of it, on a device. A part is compiled only if it is needed."""

    backend: Backend
    program: Program
    whole: Lane
    max_tokens: int
    is_part: bool
    compiled: list[Lane]  # every lane of the model so far
    trusts_cache: bool

    @cached_property
    def lane(self) -> Lane:
        if not self.is_part:
            return self.whole
        with topology.running_on(self.backend.cpus):
            self.compiled.append(
                lane := self.backend.compile_part(self.program, self.whole, self.max_tokens)
            )
        return lane

    @cached_property
    def offline(self) -> Lane:
        with topology.running_on(self.backend.cpus):
            self.compiled.append(lane := self.backend.compile_offline(self.program, self.whole))
        lane.warm()
        return lane

    @cached_property
    def shape(self) -> Shape:
        return Shape.of(self.program, self.whole.padded)

    @cached_property
    def profile(self) -> Profile:
        cache = ProfileCache(self.backend, self.program, self.max_tokens)
        if not self.trusts_cache or (profile := cache.read()) is None:
            profile, undisturbed = calibrate(self.lane, self.program, self.shape)
            if undisturbed:
                cache.write(profile)
        return profile


_Layouts = dict[str, list[_Site]]  # the stages of each plan, by its name


def deploy(
    name: str,
    program: Program,
    backends: list[Backend],
    forced: str,
    max_queue: int,
    *,
    may_skip: bool = False,
    keep_all: bool = False,
) -> Deployment:
    """`may_skip` does without a GPU that cannot take the model.

    `keep_all` is for a survey: it calibrates afresh, and keeps the plans that lose.
    """
    names = _plan_names(backends, mixed=program.form is None)
    wanted = _matching(forced, names)
    used = {device for plan in wanted for device in plan.split("+")} | {"cpu"}
    backends = [backend for backend in backends if backend.device in used]
    compiled: list[Lane] = []
    try:
        site = partial(_Site, compiled=compiled, trusts_cache=not keep_all)
        whole_sites = _whole_sites(program, backends, site, compiled, may_skip and forced == "auto")
        wholes = {each.backend: each.whole for each in whole_sites}
        layouts = _layouts(program, whole_sites, site)
        if forced == "auto":
            chosen = _without_losers(layouts)
        else:
            chosen = {plan: layouts[plan] for plan in wanted}
        routed = len(chosen) > 1 or keep_all
        plans = [_plan(plan, sites, routed) for plan, sites in chosen.items()]
        unchosen = [plan for plan in wanted if keep_all and plan in layouts and plan not in chosen]
        losers = [_plan(plan, layouts[plan], routed) for plan in unchosen]
        spare = ["cpu"] if "cpu" in layouts and "cpu" not in chosen else []
        fallbacks = [_plan(plan, layouts[plan], routed=False) for plan in spare]
        offline = _offline(name, whole_sites, [*chosen], max_queue)
    except BaseException:
        for lane in reversed(compiled):
            lane.close()
        raise
    in_use = {*wholes.values(), *(stage.lane for plan in plans + losers for stage in plan.stages)}
    for lane in reversed(compiled):
        if lane not in in_use and lane not in offline.lanes:
            lane.close()
    lanes = [lane for lane in compiled if lane in in_use]
    return Deployment(name, list(wholes), lanes, plans, fallbacks, losers, max_queue, offline)


def _offline(name: str, sites: list[_Site], chosen: list[str], max_queue: int) -> Deployment:
    """Offline work runs whole on the GPUs, if there are any, and on the CPU only if they fail.

    Otherwise the time that it spends suspended would decide the precision of its results.
    """
    used = {device for plan in chosen for device in plan.split("+")} - {"cpu"} or {"cpu"}
    pure = [site.backend.device in used for site in sites]
    plans: list[Plan] = []
    fallbacks: list[Plan] = []
    for site, is_chosen in zip(sites, pure, strict=True):
        lane, station = site.offline, ENGINE.station(site.backend, offline=True)
        profile = site.profile if is_chosen and sum(pure) > 1 else Profile.guess(site.shape)
        stage = Stage(station, Cost(site.shape, profile), lane)
        plan = Plan(station.name, (stage,), lane.max_tokens, lane.max_sequences)
        (plans if is_chosen else fallbacks).append(plan)
    backends, lanes = [site.backend for site in sites], [site.offline for site in sites]
    return Deployment(name, backends, lanes, plans, fallbacks, [], max_queue, None)


def _plan_names(backends: list[Backend], mixed: bool) -> list[str]:
    devices = [backend.device for backend in backends]
    beside_cpu = devices[:-1] if mixed and "cpu" in devices else []
    return [*devices, *(name for d in beside_cpu for name in (f"cpu+{d}", f"{d}+cpu"))]


def _matching(forced: str, names: list[str]) -> list[str]:
    """In a plan's name, gpu stands for any device but the CPU."""

    def general(name: str) -> str:
        return "+".join(device if device == "cpu" else "gpu" for device in name.split("+"))

    if matches := [name for name in names if forced in ("auto", name, general(name))]:
        return matches
    offered = ", ".join(dict.fromkeys(["auto", *map(general, names), *names]))
    raise InputError(f"there is no plan {forced!r} on these devices; use one of {offered}")


def _whole_sites(
    program: Program,
    backends: list[Backend],
    site: Callable[..., _Site],
    compiled: list[Lane],
    may_skip: bool,
) -> list[_Site]:
    sites = []
    for backend in backends:
        try:
            with topology.running_on(backend.cpus):
                compiled.append(lane := backend.compile(program))
            lane.warm()
            whole = site(backend, program, lane, lane.max_tokens, is_part=False)
            _ = whole.offline
            if may_skip and backend.device != "cpu":
                _ = whole.profile  # calibration is its first real work, and may fail too
        except DeviceError as error:
            if not may_skip or backend.device == "cpu":
                raise
            log.warning("%s is left out: %s", backend.device, error)
        else:
            sites.append(whole)
    return sites


def _layouts(program: Program, whole_sites: list[_Site], site: Callable[..., _Site]) -> _Layouts:
    layouts = {each.backend.device: [each] for each in whole_sites}
    wholes = {each.backend: each.whole for each in whole_sites}
    *others, cpu = wholes
    if cpu.device != "cpu" or program.form is not None:
        return layouts
    for other in others:
        for order, at in (((cpu, other), front_cut(program)), ((other, cpu), tail_cut(program))):
            parts, tokens = cut(program, at), wholes[other].max_tokens
            if parts[0].output.rows is Rows.TOKENS:
                tokens = max(min(tokens, _MAX_CUT_TOKENS), program.max_length)
            layouts["+".join(backend.device for backend in order)] = [
                site(backend, part, wholes[backend], tokens, is_part=True)
                for backend, part in zip(order, parts, strict=True)
            ]
    return layouts


def _without_losers(layouts: _Layouts) -> _Layouts:
    """A mixed plan needs both of its devices. If one alone is as fast, no load can favour it."""
    kept = {name: sites for name, sites in layouts.items() if len(sites) == 1}
    for name, sites in layouts.items():
        if name in kept:
            continue
        try:
            mixed, *pure = map(_dry_plan, [sites, *(kept[site.backend.device] for site in sites)])
            for tokens in (4**power for power in range(2, 9)):
                batch = sample_batch(sites[0].whole, tokens)
                to_beat = min(finish_time(plan, batch, 0.0) for plan in pure)
                if finish_time(mixed, batch, 0.0) <= _WORTHWHILE * to_beat:
                    if all(site.lane for site in sites):
                        kept[name] = sites
                    break
        except DeviceError as error:  # such as no room for its buffers
            log.info("the plan %s is left out: %s", name, error)
    return kept


def _dry_plan(sites: list[_Site]) -> Plan:
    """One that can be costed, on idle devices, but not run."""
    stages = (Stage(Station("", 1), Cost(site.shape, site.profile), None) for site in sites)
    tokens = min(site.max_tokens for site in sites)
    return Plan("", tuple(stages), tokens, tokens)


def _plan(name: str, sites: list[_Site], routed: bool) -> Plan:
    stages = tuple(
        Stage(
            ENGINE.station(site.backend),
            Cost(site.shape, site.profile if routed else Profile.guess(site.shape)),
            site.lane,
        )
        for site in sites
    )
    lanes = [site.lane for site in sites]
    for lane in lanes:
        lane.warm()
    return Plan(
        name,
        stages,
        min(lane.max_tokens for lane in lanes),
        min(lane.max_sequences for lane in lanes),
    )
