// What Triton's launcher needs of the CUDA driver. It runs nothing, and reports each launch.
#include <string.h>

#include "cuda.h"

// The words are the grid, the block, the shared memory, and four for each attribute.
void (*on_launch)(const char *name, unsigned *words, int count, void *stream, void **params);
int encodings, launch_status;
CUdeviceptr unreachable;
static _Thread_local CUcontext current;

CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current, 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)1, 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "planted", 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = 0, 0; }
CUresult cuDriverGetVersion(int *version) { return *version = 13000, 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return *module = (CUmodule)1, 0; }

// Of the attributes, only the limits on shared memory and on threads matter.
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) { return *value = 232448, 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  return *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return *function = (CUfunction)strdup(name), 0;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
  return *(CUdeviceptr *)value = address, address == unreachable ? CUDA_ERROR_INVALID_VALUE : 0;
}

// The map holds the address, the options, and three figures for each axis.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *block,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  cuuint64_t words[16] = {(cuuint64_t)address, type | swizzle << 8 | fill << 16};
  for (cuuint32_t axis = 0; axis < rank && axis < 4; axis++) {
    words[2 + 3 * axis] = sizes[axis];
    words[3 + 3 * axis] = axis ? strides[axis - 1] : 0;
    words[4 + 3 * axis] = block[axis];
  }
  memcpy(map, words, sizeof words);
  encodings++;
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **params, void **extra) {
  if (!current || launch_status) return current ? launch_status : CUDA_ERROR_INVALID_CONTEXT;
  unsigned words[7 + 4 * 5] = {config->gridDimX,  config->gridDimY,  config->gridDimZ,      config->blockDimX,
                               config->blockDimY, config->blockDimZ, config->sharedMemBytes};
  for (unsigned each = 0; each < config->numAttrs; each++) {
    CUlaunchAttribute *attribute = &config->attrs[each];
    words[7 + 4 * each] = attribute->id;
    memcpy(&words[8 + 4 * each], &attribute->value, attribute->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION ? 12 : 4);
  }
  if (on_launch) on_launch((const char *)function, words, 7 + 4 * config->numAttrs, config->hStream, params);
  return 0;
}
