# Builds the emulator in $(OUT), under each of the names that the library loads. $(NVIDIA) is the directory of PyPI's packages.
# With COUNT_TRAFFIC=1 it counts the kernels' memory traffic, and no longer computes whole steps.

KERNELS := ../../src/backend/cuda/kernels
# A misaligned vector would fault on a GPU, so it traps here.
CXXFLAGS := -std=c++17 -O2 -g1 -march=native -fPIC -fno-strict-aliasing -fno-semantic-interposition -Wall -Wextra -Werror \
	-Wno-unknown-pragmas -fno-ipa-icf -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error \
	-I$(KERNELS) -isystem $(NVIDIA)/cu13/include

ifdef COUNT_TRAFFIC
$(OUT)/libcuda.so: $(OUT)/traffic.o
$(OUT)/kernels.o: CXXFLAGS += -DCOUNT_TRAFFIC -fno-sanitize=all -fsanitize=kernel-address \
	--param asan-instrumentation-with-call-threshold=0 --param asan-stack=0 --param asan-globals=0
endif

$(OUT)/libcuda.so: $(OUT)/driver.o $(OUT)/kernels.o $(OUT)/libraries.o
	$(CXX) -shared -Wl,-Bsymbolic -Wl,--no-undefined $^ -llapack -lblas -o $@
	ln -sf libcuda.so $(OUT)/libcublas.so
	ln -sf libcuda.so $(OUT)/libcusolver.so

$(OUT)/%.o: %.cpp emulator.h
	mkdir -p $(OUT)
	$(CXX) $(CXXFLAGS) -c $< -o $@

$(OUT)/kernels.o: $(wildcard $(KERNELS)/*.cu $(KERNELS)/*.cuh $(KERNELS)/*.h)
