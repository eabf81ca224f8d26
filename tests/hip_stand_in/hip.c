/* Takes the place of libamdhip64. It runs nothing, and hands each launch to `on_launch`. */
#include <dlfcn.h>
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <stdlib.h>
#include <string.h>

struct ihipModule_t { char *code; size_t size; };
struct ihipModuleSymbol_t { hipModule_t module; char *name; };

void (*on_launch)(char *code, size_t size, char *name, unsigned *sizes, void *stream, void **params);
hipError_t launch_status;
void *unreachable;

hipError_t hipDriverGetVersion(int *version) { *version = 70100000; return hipSuccess; }

hipError_t hipGetDevice(int *device) { *device = 0; return hipSuccess; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
    *properties = (hipDeviceProp_t){.gcnArchName = "gfx942", .warpSize = 64, .sharedMemPerBlock = 65536};
    return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
    const Elf64_Ehdr *header = image;
    size_t size = header->e_shoff + header->e_shnum * header->e_shentsize; /* the section table comes last */
    *module = malloc(sizeof **module);
    **module = (struct ihipModule_t){memcpy(malloc(size), image, size), size};
    return hipSuccess;
}

hipError_t hipModuleLoadDataEx(hipModule_t *module, const void *image, unsigned count, hipJitOption *options,
                               void **values) {
    return hipModuleLoadData(module, image);
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    *function = malloc(sizeof **function);
    **function = (struct ihipModuleSymbol_t){module, strdup(name)};
    return hipSuccess;
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t function) {
    *value = attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                 unsigned by, unsigned bz, unsigned lds, hipStream_t stream, void **params,
                                 void **extra) {
    if (launch_status) return launch_status;
    if ((uint64_t)gx * bx > UINT32_MAX || gy > 65536 || gz > 65536) return hipErrorInvalidValue;
    unsigned sizes[] = {gx, gy, gz, bx, by, bz, lds};
    if (on_launch) on_launch(function->module->code, function->module->size, function->name, sizes, stream, params);
    return hipSuccess;
}

hipError_t hipPointerGetAttribute(void *value, hipPointer_attribute which, hipDeviceptr_t address) {
    *(hipDeviceptr_t *)value = address;
    return which == HIP_POINTER_ATTRIBUTE_DEVICE_POINTER && address != unreachable ? hipSuccess : hipErrorInvalidValue;
}

const char *hipGetErrorString(hipError_t error) { return "planted"; }

static hipError_t succeed(void) { return hipSuccess; }

/* Triton finds every other function through this one. */
hipError_t hipGetProcAddress(const char *name, void **found, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
    void *self = dlopen("libamdhip64.so.7", RTLD_NOW | RTLD_NOLOAD);
    *found = dlsym(self, strcmp(name, "hipGetDeviceProperties") ? name : "hipGetDevicePropertiesR0600");
    if (!*found) *found = succeed;
    if (status) *status = HIP_GET_PROC_ADDRESS_SUCCESS;
    return hipSuccess;
}
