# Builds the sycl back end's library. `make sycl` in the root runs this: see docs/sycl.md.
TOOLCHAIN ?= $(error set TOOLCHAIN to the folder that has bin/icpx)
BUILD ?= $(error set BUILD to a folder for the objects)
LIBRARY ?= $(BUILD)/libcrosslane_sycl.so
# Such as spir64,nvidia_gpu_sm_90,amd_gpu_gfx942. spir64 is compiled for the device on first use.
TARGETS ?= spir64
EXTRA ?=

ICPX := $(TOOLCHAIN)/bin/icpx -fsycl -fsycl-targets=$(TARGETS) -fsycl-device-code-split=per_kernel
# icpx defaults to fast maths, which would lose infinities and NaNs.
FLAGS := -std=c++20 -O2 -fPIC -fvisibility=hidden -fp-model=precise -ffp-contract=fast \
         -Wno-overriding-option -Wall -Wno-unused-const-variable \
         -fno-sycl-instrument-device-code $(EXTRA)
OBJECTS := $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard *.cpp kernels/*.cpp))

# A running process keeps the old file.
$(LIBRARY): $(OBJECTS)
	@mkdir -p $(@D)
	$(ICPX) $(FLAGS) -shared $^ -Wl,-rpath,$(TOOLCHAIN)/lib -o $@.new
	@mv $@.new $@

$(BUILD)/%.o: %.cpp $(BUILD)/flags
	@mkdir -p $(@D)
	$(ICPX) $(FLAGS) -MMD -MF $(@:.o=.d) -c $< -o $@

$(BUILD)/flags: always
	@mkdir -p $(@D)
	@echo '$(ICPX) $(FLAGS)' | cmp -s - $@ || echo '$(ICPX) $(FLAGS)' > $@

.PHONY: always
-include $(OBJECTS:.o=.d)
