// Stands in for libcuda and libamdhip64, so that Triton's real launchers run without a GPU.
// Calls succeed at once and no kernel runs. Each launch is passed to `on_launch`, if that is set.

#include <stdint.h>
#include <string.h>

typedef struct {  // the first fields of CUlaunchConfig
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
} config;

void (*on_launch)(const config *, void *function, void **parameters);
int refuses_pointers;  // as a real driver does when it is given host memory
static uintptr_t functions_loaded;

enum { SUCCESS, INVALID_VALUE, MAX_THREADS_PER_BLOCK = 0 };

int cuLaunchKernelEx(const config *launch, void *function, void **parameters, void **extra) {
    if (on_launch) on_launch(launch, function, parameters);
    return SUCCESS;
}

int cuPointerGetAttribute(uint64_t *out, int attribute, uint64_t pointer) {
    *out = pointer;
    return refuses_pointers ? INVALID_VALUE : SUCCESS;
}

int cuFuncGetAttribute(int *out, int attribute, void *function) {
    *out = attribute == MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return SUCCESS;
}

// Each binary gets a handle of its own, so that a record shows which one was launched.
int cuModuleGetFunction(uintptr_t *out, void *module, const char *name) { *out = ++functions_loaded; return SUCCESS; }
int cuModuleLoadData(uintptr_t *out, const void *binary) { *out = 1; return SUCCESS; }
int cuCtxGetCurrent(uintptr_t *out) { *out = 1; return SUCCESS; }
int cuDriverGetVersion(int *out) { *out = 13000; return SUCCESS; }
int cuDeviceGetAttribute(int *out, int attribute, int device) { *out = 227 * 1024; return SUCCESS; }  // shared memory

#define DOES_NOTHING(name) int name(void) { return SUCCESS; }
DOES_NOTHING(cuCtxGetDevice)
DOES_NOTHING(cuCtxGetLimit)
DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cuCtxSetLimit)
DOES_NOTHING(cuDeviceGet)
DOES_NOTHING(cuDevicePrimaryCtxRetain)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuGetErrorString)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuStreamIsCapturing)
DOES_NOTHING(succeed)

// Triton asks HIP for each function by name.

static int hipModuleLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, void *stream, void **parameters, void **extra) {
    const config launch = {{x, y, z}, {block_x, block_y, block_z}, shared_bytes, stream};
    return cuLaunchKernelEx(&launch, function, parameters, extra);
}

int hipDriverGetVersion(int *out) { *out = 70000000; return SUCCESS; }

int hipGetProcAddress(const char *name, void **out) {
    *out = !strcmp(name, "hipModuleLaunchKernel")    ? (void *)hipModuleLaunchKernel
           : !strcmp(name, "hipPointerGetAttribute") ? (void *)cuPointerGetAttribute
           : !strcmp(name, "hipFuncGetAttribute")    ? (void *)cuFuncGetAttribute
           : !strcmp(name, "hipModuleGetFunction")   ? (void *)cuModuleGetFunction
           : !strcmp(name, "hipModuleLoadDataEx")    ? (void *)cuModuleLoadData
                                                     : (void *)succeed;
    return SUCCESS;
}
