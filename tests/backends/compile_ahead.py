"""Print how many kernels are compiled ahead of a decoder's pass, and how many are left for it."""

from triton import knobs

from crosslane.backends.cuda import tuning
from crosslane.backends.cuda.kernels.launch import compile_ahead
from crosslane.backends.cuda.lowering import Span
from tests.backends.compile_for_hopper import pretend_to_have_hopper
from tests.backends.compiling import CASES, compile_candidates, on_host

if __name__ == "__main__":
    pretend_to_have_hopper(lambda *_: None)
    tuning.choices = lambda _: {}
    compiled = []
    knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled.append(fn.name)
    program = CASES["linear-q8_0"].program()
    lowered, port = on_host(program, "fp16", 16)
    where = Span.of(program), lowered.largest, *port.ends(lowered.largest, mapped=True)

    compile_ahead(lambda: lowered.built_in(*where, tuning.Foresight()))
    print(ahead := len(compiled))
    for launch in lowered.launches(*where, compile_candidates):
        launch()
    print(len(compiled) - ahead)
