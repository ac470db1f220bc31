# Builds the sycl back end's library. `make sycl` in the root runs this: see docs/sycl.md.
TOOLCHAIN ?= $(error set TOOLCHAIN to the folder that has bin/icpx)
BUILD ?= $(error set BUILD to a folder for the objects)
LIBRARY ?= $(BUILD)/libcrosslane_sycl.so
# Such as spir64,nvidia_gpu_sm_90,amd_gpu_gfx942. spir64 is compiled for the device on first use.
TARGETS ?= spir64
EXTRA ?=
# The folder that has oneMKL's include/ and lib/, or nothing.
MKL ?=

ICPX := $(TOOLCHAIN)/bin/icpx -fsycl -fsycl-targets=$(TARGETS) -fsycl-device-code-split=per_kernel
# icpx defaults to fast maths, which would lose infinities and NaNs.
FLAGS := -std=c++20 -O2 -fPIC -fvisibility=hidden -fp-model=precise -ffp-contract=fast \
         -Wno-overriding-option -Wall -Wno-unused-const-variable \
         -fno-sycl-instrument-device-code $(EXTRA)
ifneq ($(MKL),)
FLAGS += -DCROSSLANE_MKL -isystem $(MKL)/include
# oneMKL does not know where the toolchain is, so what it needs from there is named too.
NEEDED := mkl_sycl_blas.so.5 mkl_intel_ilp64.so.2 mkl_tbb_thread.so.2 mkl_core.so.2 \
          tbb.so.12 OpenCL.so.1
LIBRARIES := -L$(MKL)/lib -L$(TOOLCHAIN)/lib -Wl,-rpath,$(MKL)/lib $(NEEDED:%=-l:lib%)
endif

# Reading SYCL's headers is most of a file's time, so the files are compiled as two units.
host := $(wildcard *.cpp) kernels/vendor.cpp
kernels := $(filter-out $(host),$(wildcard kernels/*.cpp))
OBJECTS := $(BUILD)/kernels.o $(BUILD)/host.o

# A running process keeps the old file.
$(LIBRARY): $(OBJECTS) Makefile
	@mkdir -p $(@D)
	$(ICPX) $(FLAGS) -shared $(OBJECTS) $(LIBRARIES) -Wl,-rpath,$(TOOLCHAIN)/lib -o $@.new
	@mv $@.new $@

$(OBJECTS): %.o: %.cpp
	$(ICPX) $(FLAGS) -I. -MMD -MP -MF $*.d -c $< -o $@

# A unit names its flags too, so that other flags rebuild it.
$(OBJECTS:.o=.cpp): $(BUILD)/%.cpp: always
	@mkdir -p $(@D)
	@{ echo '// $(ICPX) $(FLAGS)'; printf '#include "%s"\n' $($*); } > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

.PHONY: always
-include $(OBJECTS:.o=.d)
