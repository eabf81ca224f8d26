// The warm launch: a call's key, its look-up and the driver's launch, for every kernel on CUDA and HIP.
//
// Python describes the work in tuples, whose fields native.py names, and nothing here checks their types.
// Whatever is unusual or wrong is declined before anything is launched. Python then does it, or words the error.
// It is compiled after variants/steps.c, which includes the headers.

#define MOST_VALUES 256  // of a kernel's parameters, and of an engine's tensors
#define MOST_MAPS 16
#define MOST_WORDS 2048  // of a key
#define MAP_BYTES 128
#define ALIGNMENT 16
#define SMALL_STORAGE (1LL << 31)

#define AT PyTuple_GET_ITEM
#define ITEMS PySequence_Fast_ITEMS
#define LENGTH PySequence_Fast_GET_SIZE
#define INT(tuple, place) PyLong_AsLongLong(AT(tuple, place))
#define METHOD(name) static PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t count)
#define METHOD_WITH_KEYWORDS(name) \
  static PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords)

typedef enum { FAILED = -1, DECLINED, DONE } Outcome;  // FAILED comes with an exception

static Outcome decline(void) {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return FAILED;  // such as an interrupt
  PyErr_Clear();
  return DECLINED;
}

// ---- What is called in torch's stable C interface, and in the driver

typedef struct { int id; _Alignas(8) unsigned value[16]; } Attribute;  // CUlaunchAttribute
typedef struct { unsigned grid[3], block[3], shared; void *stream; Attribute *attributes; unsigned count; } Config;
enum { COOPERATIVE = 2, CLUSTER_SIZE = 4, CLUSTER_POLICY = 5, DEPENDENT_LAUNCH = 6 };  // attributes
enum { SPREAD = 1, DEVICE_POINTER = 3, STRIDED = 0, CUDA = 1 };

static struct {
  int (*address)(void *, void **), (*dim)(void *, int64_t *), (*sizes)(void *, int64_t **),
      (*strides)(void *, int64_t **), (*offset)(void *, int64_t *), (*storage)(void *, int64_t *),
      (*dtype)(void *, int32_t *), (*layout)(void *, int32_t *), (*device_type)(void *, int32_t *),
      (*device_index)(void *, int32_t *);
} torch;

static struct {
  int (*pointer_attribute)(void *, int, uint64_t);
  int (*launch)(const Config *, void *, void **, void **), (*error)(int, const char **), (*context)(void **),
      (*device)(int *, int), (*retain)(void **, int), (*set_context)(void *);
  int (*hip_launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                    void **);
  const char *(*hip_error)(int);
} driver;

static Py_ssize_t handle_at;  // the word of a tensor's object that is its at::Tensor
static PyObject *tensor_type, *parameter_type, *increment_version;
static PyObject *s_data_ptr, *s_is_neg, *s_is_nested, *s_ptr_range, *s_calls, *s_get, *s_dtype, *s_device;

// use_torch(addresses, handle_at, Tensor, Parameter, increment_version), and use_driver(addresses).
METHOD(use_torch) {
  memcpy(&torch, PyBytes_AS_STRING(args[0]), sizeof torch);
  handle_at = PyLong_AsSsize_t(args[1]);
  tensor_type = Py_NewRef(args[2]), parameter_type = Py_NewRef(args[3]), increment_version = Py_NewRef(args[4]);
  Py_RETURN_NONE;
}

METHOD(use_driver) {
  memcpy(&driver, PyBytes_AS_STRING(args[0]), sizeof driver);
  Py_RETURN_NONE;
}

// ---- Tensors

typedef struct { int32_t type, index; } Device;
typedef struct { void *handle; uint64_t address; Device device; } Tensor;

// False for a subclass, which may redefine anything, and for a tensor with no plain memory on the host or a GPU.
static bool read_tensor(PyObject *object, Tensor *tensor) {
  if ((PyObject *)Py_TYPE(object) != tensor_type && (PyObject *)Py_TYPE(object) != parameter_type) return false;
  void *handle = tensor->handle = (void **)object + handle_at;
  int32_t layout;
  return !torch.layout(handle, &layout) && layout == STRIDED && !torch.device_type(handle, &tensor->device.type) &&
         tensor->device.type <= CUDA && !torch.device_index(handle, &tensor->device.index) &&
         !torch.address(handle, (void **)&tensor->address);
}

static bool read_on(Device device, PyObject *object, Tensor *tensor) {
  return read_tensor(object, tensor) && tensor->device.type == device.type && tensor->device.index == device.index;
}

// What is not a plain tensor on the device is asked for its address. A dry run's tensors give none.
static bool read_address(Device device, PyObject *object, uint64_t *address) {
  Tensor tensor;
  if (read_on(device, object, &tensor)) return *address = tensor.address, true;
  PyObject *found = PyObject_CallMethodNoArgs(object, s_data_ptr);
  *address = found ? PyLong_AsUnsignedLongLong(found) : 0;
  Py_XDECREF(found);
  return !PyErr_Occurred();
}

// Takes over the reference. An error counts as true, and is left set.
static bool is_true(PyObject *object) {
  bool result = !object || PyObject_IsTrue(object);
  Py_XDECREF(object);
  return result;
}

// ---- One launch

enum { K_FORMAT, K_EXPANDERS, K_THREADS, K_SHARED, K_CTAS, K_COOPERATIVE, K_DEPENDENT, K_DEVICE_TYPE, K_DEVICE };
enum { B_INDEX, B_OFFSET, B_FORM, B_FIND, B_ENCODE };  // a plan's buffer; the last three are a descriptor's

typedef struct {
  _Alignas(MAP_BYTES) char maps[MOST_MAPS][MAP_BYTES];
  uint64_t slots[MOST_VALUES];  // a narrower parameter is the low bytes of its slot
  void *params[MOST_VALUES];
  int count, map_count;
  const char *format;  // what is left of it
  PyObject *kernel;
  Device device;
  const uint64_t *addresses;  // of a plan's tensors, or NULL
} Packed;

static Device device_of(PyObject *kernel) { return (Device){INT(kernel, K_DEVICE_TYPE), INT(kernel, K_DEVICE)}; }

static bool check(int status) {
  if (!status) return true;
  const char *text = "unknown error";
  if (driver.hip_launch) {
    PyErr_Format(PyExc_RuntimeError, "Triton Error [HIP]: Code: %d, Message: %s", status, driver.hip_error(status));
  } else {
    driver.error(status, &text);
    PyErr_Format(PyExc_RuntimeError, "Triton Error [CUDA]: %s", text ? text : "unknown error");
  }
  return false;
}

// A new thread has no CUDA context, which encoding a descriptor needs too.
static bool has_context(PyObject *kernel) {
  void *context;
  int device;
  if (driver.hip_launch) return true;
  if (!check(driver.context(&context))) return false;
  return context || (check(driver.device(&device, INT(kernel, K_DEVICE))) &&
                     check(driver.retain(&context, device)) && check(driver.set_context(context)));
}

static bool push(Packed *packed, uint64_t bits) {
  packed->slots[packed->count] = bits;
  packed->params[packed->count] = &packed->slots[packed->count];
  return ++packed->count;
}

static uint64_t address_in_plan(Packed *packed, PyObject *buffer) {
  return packed->addresses[INT(buffer, B_INDEX)] + INT(buffer, B_OFFSET);
}

static bool pack_pointer(Packed *packed, PyObject *value) {
  Tensor tensor;
  uint64_t address;
  int64_t storage;
  if (packed->addresses && PyTuple_Check(value)) return push(packed, address_in_plan(packed, value));
  if (value == Py_None) return push(packed, 0);
  if (PyLong_Check(value)) return push(packed, PyLong_AsUnsignedLongLong(value)) && !PyErr_Occurred();
  if (read_on(packed->device, value, &tensor) && !torch.storage(tensor.handle, &storage) && storage)
    return push(packed, tensor.address);
  // Pinned, freed or another GPU's memory: the driver says whether this GPU can reach it, and where.
  return read_address(packed->device, value, &address) &&
         !(address && driver.pointer_attribute(&address, DEVICE_POINTER, address)) && push(packed, address);
}

static bool pack_integer(Packed *packed, PyObject *value, int64_t least, int64_t most) {
  int64_t number = PyLong_AsLongLong(value);
  return !(number == -1 && PyErr_Occurred()) && least <= number && number <= most && push(packed, number);
}

static bool pack_float(Packed *packed, PyObject *value, char code) {
  union { double wide; float single; uint32_t single_bits; char bytes[8]; uint64_t bits; } out = {0};
  double number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred()) return false;
  if (code == 'd') out.wide = number;
  else if (code != 'e') out.single = number;
  else if (PyFloat_Pack2(number, out.bytes, 1)) return false;
  return push(packed, code == 'E' ? out.single_bits >> 16 : out.bits);  // Triton truncates to bf16
}

// What Triton makes of a descriptor: a list of its tensor map, its shape and its strides.
static PyObject *expand(Packed *packed, PyObject *value) {
  if (!packed->addresses) return PyObject_CallOneArg(AT(AT(packed->kernel, K_EXPANDERS), packed->map_count), value);
  PyObject *key = Py_BuildValue("OK", AT(value, B_FORM), (unsigned long long)address_in_plan(packed, value));
  PyObject *found = key ? PyObject_CallOneArg(AT(value, B_FIND), key) : NULL;
  if (found == Py_None) Py_SETREF(found, PyObject_CallOneArg(AT(value, B_ENCODE), key));
  Py_XDECREF(key);
  return found;
}

// Packs values up to the format's next closing bracket. Its codes are listed in native.py.
static bool pack(Packed *packed, PyObject *const *values, Py_ssize_t count) {
  for (Py_ssize_t place = 0; place < count; place++) {
    PyObject *value = values[place];
    bool ok = true;
    char code = *packed->format++;
    switch (code) {
      case '-': break;
      case 'P': ok = pack_pointer(packed, value); break;
      case 'b': ok = pack_integer(packed, value, INT8_MIN, INT8_MAX); break;
      case 'h': ok = pack_integer(packed, value, INT16_MIN, INT16_MAX); break;
      case 'i': ok = pack_integer(packed, value, INT32_MIN, INT32_MAX); break;
      case 'q': ok = pack_integer(packed, value, INT64_MIN, INT64_MAX); break;
      case 'B': ok = pack_integer(packed, value, 0, UINT8_MAX); break;
      case 'H': ok = pack_integer(packed, value, 0, UINT16_MAX); break;
      case 'I': ok = pack_integer(packed, value, 0, UINT32_MAX); break;
      case 'Q': ok = push(packed, PyLong_AsUnsignedLongLong(value)) && !PyErr_Occurred(); break;
      case 'e': case 'E': case 'f': case 'd': ok = pack_float(packed, value, code); break;
      case '(': ok = PyTuple_Check(value) && pack(packed, ITEMS(value), LENGTH(value)); break;
      case '[':
        value = expand(packed, value);
        ok = value && PyList_Check(value) && pack(packed, ITEMS(value), LENGTH(value));
        Py_XDECREF(value);
        break;
      case 'M':  // Triton's object ends in the map
        packed->params[packed->count++] = memcpy(
            packed->maps[packed->map_count++], (char *)value + Py_TYPE(value)->tp_basicsize - MAP_BYTES, MAP_BYTES);
        break;
      default: ok = false;
    }
    if (!ok) return false;
  }
  return *packed->format++ == ')';
}

// `head` is the grid's three sizes, the stream and the function. If this declines, an exception may be set.
static Outcome launch(PyObject *kernel, PyObject *const *head, PyObject *const *values, Py_ssize_t count,
                      const uint64_t *addresses) {
  Packed packed;
  packed.count = packed.map_count = 0, packed.kernel = kernel, packed.addresses = addresses;
  packed.format = PyBytes_AS_STRING(AT(kernel, K_FORMAT)), packed.device = device_of(kernel);
  if (!has_context(kernel)) return FAILED;
  if (!pack(&packed, values, count)) return DECLINED;
  push(&packed, 0), push(&packed, 0);  // Triton's two scratch buffers, which such a kernel does not use

  Attribute attributes[4];
  unsigned ctas = INT(kernel, K_CTAS);
  Config config = {{0}, {INT(kernel, K_THREADS), 1, 1}, INT(kernel, K_SHARED), NULL, attributes, 0};
  for (int axis = 0; axis < 3; axis++) {
    long long size = PyLong_AsLongLong(head[axis]);
    if (size < 0 || size > INT32_MAX / (axis ? 1 : ctas)) return DECLINED;
    config.grid[axis] = axis ? size : size * ctas;
  }
  config.stream = PyLong_AsVoidPtr(head[3]);
  void *function = PyErr_Occurred() ? NULL : PyLong_AsVoidPtr(head[4]);
  if (!function) return DECLINED;
  if (!config.grid[0] || !config.grid[1] || !config.grid[2]) return DONE;
  if (INT(kernel, K_DEPENDENT)) attributes[config.count++] = (Attribute){DEPENDENT_LAUNCH, {1}};
  if (INT(kernel, K_COOPERATIVE)) attributes[config.count++] = (Attribute){COOPERATIVE, {1}};
  if (ctas > 1) {
    attributes[config.count++] = (Attribute){CLUSTER_SIZE, {ctas, 1, 1}};
    attributes[config.count++] = (Attribute){CLUSTER_POLICY, {SPREAD}};
  }
  int status;
  Py_BEGIN_ALLOW_THREADS  // a full queue makes the driver wait
  status = !driver.hip_launch ? driver.launch(&config, function, packed.params, NULL)
                              : driver.hip_launch(function, config.grid[0], config.grid[1], config.grid[2],
                                                  config.block[0], 1, 1, config.shared, config.stream,
                                                  packed.params, NULL);
  Py_END_ALLOW_THREADS
  return check(status) ? DONE : FAILED;
}

// launch_kernel(kernel, x, y, z, stream, function, values) says whether it launched.
METHOD(launch_kernel) {
  Outcome outcome = launch(args[0], args + 1, ITEMS(args[6]), LENGTH(args[6]), NULL);
  if (outcome == DECLINED) outcome = decline();
  return outcome == FAILED ? NULL : PyBool_FromLong(outcome);
}

// ---- Keys: bytes, or else a tuple of bytes and the objects that only Python can compare

typedef struct { int64_t words[MOST_WORDS]; int count; PyObject *objects; } Key;

// Each part of a key starts with its tag, which says how many words follow.
enum { MISSING, NONE, BOOLEAN, INTEGER, FLOAT, TENSOR, TUPLE, OBJECT, DEFAULT, VALUE = 16 };

static bool add(Key *key, int64_t word) {
  if (key->count == MOST_WORDS) return false;
  key->words[key->count++] = word;
  return true;
}

// With its type, since Python holds that True == 1 == 1.0.
static bool add_object(Key *key, PyObject *object) {
  if (!key->objects && !(key->objects = Py_BuildValue("[O]", Py_None))) return false;
  return add(key, OBJECT) && add(key, (intptr_t)Py_TYPE(object)) && !PyList_Append(key->objects, object);
}

static bool add_new_object(Key *key, PyObject *object) {
  bool ok = object && add_object(key, object);
  Py_XDECREF(object);
  return ok;
}

static bool is_int64(PyObject *value, int64_t *number) {
  int overflow = 1;
  if (PyLong_CheckExact(value)) *number = PyLong_AsLongLongAndOverflow(value, &overflow);
  return !overflow;
}

static bool add_value(Key *key, PyObject *value) {
  int64_t number;
  if (value == Py_None) return add(key, NONE);
  if (PyBool_Check(value)) return add(key, BOOLEAN | VALUE) && add(key, value == Py_True);
  if (is_int64(value, &number)) return add(key, INTEGER | VALUE) && add(key, number);
  return add_object(key, value);
}

// How much of an argument is in a key. As in native.py.
enum { CONSTANT = 1, SPECIALISED = 2, ALIGNED = 4, EXACT = 8, SIZES = 16, STRIDES = 32, RANGED = 64 };

static bool add_tensor(Key *key, Tensor *tensor, int mode, int64_t *storage) {
  int32_t dtype;
  int64_t dim = 0, *sizes, *strides;
  if (torch.dtype(tensor->handle, &dtype) || torch.storage(tensor->handle, storage)) return false;
  if (mode & (EXACT | SIZES) && (torch.dim(tensor->handle, &dim) || torch.sizes(tensor->handle, &sizes) ||
                                 torch.strides(tensor->handle, &strides)))
    return false;
  int64_t aligned = mode & ALIGNED && tensor->address % ALIGNMENT == 0, small = *storage < SMALL_STORAGE;
  bool ok = add(key, TENSOR | aligned << 8 | small << 9 | dtype << 16 | dim << 32);
  for (int axis = 0; axis < dim; axis++)
    ok = ok && add(key, sizes[axis]) && (!(mode & STRIDES) || add(key, strides[axis]));
  return ok;
}

// Frees the key. Gives NULL unless it is `whole`.
static PyObject *finish(Key *key, bool whole) {
  PyObject *made = whole ? PyBytes_FromStringAndSize((char *)key->words, key->count * sizeof(int64_t)) : NULL;
  if (made && key->objects) {
    PyList_SetItem(key->objects, 0, made);
    made = PyList_AsTuple(key->objects);
  }
  Py_XDECREF(key->objects);
  return made;
}

// Takes over the key. Gives a new reference, or NULL.
static PyObject *look_up(PyObject *table, PyObject *key) {
  PyObject *found = key ? Py_XNewRef(PyDict_GetItemWithError(table, key)) : NULL;
  Py_XDECREF(key);
  return found;
}

// ---- Plans

enum { S_KERNEL, S_FUNCTION, S_GRID, S_VALUES, S_USED };
enum { P_STEPS, P_STREAM, P_EXTENTS, P_NEEDED, P_OUTPUTS, P_WORKSPACE, P_ALLOCATE, P_CURRENT, P_DEVICE };
enum { E_PLACE, E_NAME, E_ITEMSIZE, E_BYTES };
enum { O_PLACE, O_LAYOUT };  // the layout is the allocator's three arguments

static Device device_of_steps(PyObject *steps) { return device_of(AT(ITEMS(steps)[0], S_KERNEL)); }

// `addresses` has the workspace's at -1.
static bool launch_all(PyObject *steps, PyObject *current_stream, const uint64_t *addresses) {
  PyObject *stream = PyObject_CallNoArgs(current_stream);
  Outcome outcome = stream ? DONE : FAILED;
  for (Py_ssize_t place = 0; outcome == DONE && place < LENGTH(steps); place++) {
    PyObject *step = ITEMS(steps)[place], **grid = ITEMS(AT(step, S_GRID)), *values = AT(step, S_VALUES);
    PyObject *head[] = {grid[0], grid[1], grid[2], stream, AT(step, S_FUNCTION)};
    outcome = launch(AT(step, S_KERNEL), head, ITEMS(values), LENGTH(values), addresses);
  }
  if (outcome == DECLINED && !PyErr_Occurred())
    PyErr_SetString(PyExc_OverflowError, "a launch's grid or one of its arguments does not fit its type");
  Py_XDECREF(stream);
  return outcome == DONE;
}

// launch_steps(steps, current_stream, tensors, workspace) is a plan's launcher, which checks nothing.
METHOD(launch_steps) {
  Py_ssize_t given = PyObject_Length(args[2]);
  if (given < 0) return NULL;
  uint64_t addresses[1 + given];
  Device device = device_of_steps(args[0]);
  for (Py_ssize_t step = 0; step < LENGTH(args[0]); step++) {
    PyObject *used = AT(ITEMS(args[0])[step], S_USED);
    for (Py_ssize_t place = 0; place < LENGTH(used); place++) {
      long long index = INT(used, place);
      PyObject *tensor = index < 0 ? Py_NewRef(args[3]) : PySequence_GetItem(args[2], index);
      bool ok = tensor && read_address(device, tensor, &addresses[1 + index]);
      Py_XDECREF(tensor);
      if (!ok) return NULL;
    }
  }
  return launch_all(args[0], args[1], addresses + 1) ? Py_NewRef(Py_None) : NULL;
}

typedef struct { uint64_t addresses[MOST_VALUES + 1]; int64_t storages[MOST_VALUES], offsets[MOST_VALUES]; } Memory;

static bool read_dense(PyObject *object, Tensor *tensor) {
  return read_tensor(object, tensor) && !is_true(PyObject_GetAttr(object, s_is_nested)) &&
         !is_true(PyObject_CallMethodNoArgs(object, s_is_neg));
}

// All that `describe_call` says of each tensor of the list `args[0]`, and then the other arguments.
static PyObject *key_of_call(PyObject *const *args, Py_ssize_t count, Memory *memory) {
  Key key;
  key.count = 0, key.objects = NULL;
  bool ok = LENGTH(args[0]) <= MOST_VALUES && add(&key, LENGTH(args[0]));
  for (Py_ssize_t place = 0; ok && place < LENGTH(args[0]); place++) {
    PyObject *given = ITEMS(args[0])[place];
    Tensor tensor = {0};
    ok = given == Py_None
             ? add(&key, NONE)
             : read_dense(given, &tensor) &&
                   add_tensor(&key, &tensor, ALIGNED | SIZES | STRIDES, &memory->storages[place]) &&
                   add(&key, (int64_t)tensor.device.type << 32 | (uint32_t)tensor.device.index) &&
                   !torch.offset(tensor.handle, &memory->offsets[place]);
    memory->addresses[1 + place] = tensor.address;
  }
  for (Py_ssize_t place = 1; ok && place < count; place++) ok = add_value(&key, args[place]);
  return finish(&key, ok);
}

typedef struct { PyObject *items[MOST_VALUES]; int count; } Items;

// Takes over the reference.
static bool append(Items *items, PyObject *item) {
  if (item && items->count < MOST_VALUES) return items->items[items->count++] = item;
  Py_XDECREF(item);
  return false;
}

// Frees the items. Gives NULL unless they are `whole`.
static PyObject *as_tuple(Items *items, bool whole) {
  PyObject *made = whole ? PyTuple_New(items->count) : NULL;
  for (int place = 0; place < items->count; place++)
    if (made) PyTuple_SET_ITEM(made, place, items->items[place]);
    else Py_DECREF(items->items[place]);
  return made;
}

static bool describe_tensor(PyObject *given, Items *kind, Items *sizes) {
  Tensor tensor;
  int64_t rank, storage, *dims, *strides;
  if (given == Py_None) return append(kind, Py_NewRef(Py_None));
  bool ok = read_dense(given, &tensor) && !torch.dim(tensor.handle, &rank) && !torch.sizes(tensor.handle, &dims) &&
            !torch.strides(tensor.handle, &strides) && !torch.storage(tensor.handle, &storage) &&
            append(kind, PyLong_FromLong(8 * rank + 4 * (tensor.address % ALIGNMENT == 0) + 2 * (storage < SMALL_STORAGE))) &&
            append(kind, PyObject_GetAttr(given, s_dtype)) && append(kind, PyObject_GetAttr(given, s_device));
  for (int64_t place = 0; ok && place < 2 * rank; place++)
    ok = append(sizes, PyLong_FromLongLong(place < rank ? dims[place] : strides[place - rank]));
  return ok;
}

// describe_call(in_python, tensors, values) is `in_python(tensors, values)`, which is tensors.py's `describe_call`.
METHOD(describe_call) {
  Items kind, sizes;
  kind.count = sizes.count = 0;
  bool ok = PyList_CheckExact(args[1]) && PyDict_CheckExact(args[2]);
  for (Py_ssize_t place = 0; ok && place < LENGTH(args[1]); place++)
    ok = describe_tensor(ITEMS(args[1])[place], &kind, &sizes);
  PyObject *name, *value;
  for (Py_ssize_t at = 0; ok && PyDict_Next(args[2], &at, &name, &value);)
    ok = append(&kind, Py_NewRef(name)) && append(&kind, Py_NewRef(Py_TYPE(value))) &&
         append(PyLong_CheckExact(value) ? &sizes : &kind, Py_NewRef(value));
  PyObject *first = as_tuple(&kind, ok), *second = as_tuple(&sizes, first);
  PyObject *both = second ? PyTuple_Pack(2, first, second) : NULL;
  Py_XDECREF(first);
  Py_XDECREF(second);
  return both || decline() == FAILED ? both : PyObject_Vectorcall(args[0], args + 1, 2, NULL);
}

// The checks of `Plan._run`, for a call with the plan's key.
static bool may_run(PyObject *plan, PyObject **tensors, Memory *memory) {
  PyObject *extents = AT(plan, P_EXTENTS), *needed = AT(plan, P_NEEDED), *outputs = AT(plan, P_OUTPUTS);
  for (Py_ssize_t each = 0; each < LENGTH(needed); each++)
    if (tensors[INT(ITEMS(needed)[each], 0)] == Py_None) return false;
  for (Py_ssize_t each = 0; each < LENGTH(extents); each++) {
    PyObject *extent = ITEMS(extents)[each];
    int64_t place = INT(extent, E_PLACE), bytes = INT(extent, E_BYTES);
    if (tensors[place] == Py_None || !bytes) continue;
    uint64_t address = memory->addresses[1 + place];
    int64_t start = memory->offsets[place] * INT(extent, E_ITEMSIZE);
    if (memory->storages[place] < start + bytes || address == (uint64_t)start) return false;
    for (Py_ssize_t output = 0; output < LENGTH(outputs); output++) {
      if (INT(ITEMS(outputs)[output], O_PLACE) != place) continue;
      for (Py_ssize_t other = 0; other < LENGTH(extents); other++) {
        int64_t at = INT(ITEMS(extents)[other], E_PLACE), size = INT(ITEMS(extents)[other], E_BYTES);
        uint64_t from = memory->addresses[1 + at];
        if (at != place && tensors[at] != Py_None && size && address < from + size && from < address + bytes)
          return false;
      }
    }
  }
  if (AT(plan, P_CURRENT) == Py_None) return true;
  PyObject *current = PyObject_CallNoArgs(AT(plan, P_CURRENT));
  bool same = current && PyLong_AsLongLong(current) == INT(plan, P_DEVICE);
  Py_XDECREF(current);
  return same;
}

static PyObject *allocate(PyObject *plan, PyObject *const *layout, uint64_t *address) {
  PyObject *made = PyObject_Vectorcall(AT(plan, P_ALLOCATE), layout, 3, NULL);
  if (made && !read_address(device_of_steps(AT(plan, P_STEPS)), made, address)) Py_CLEAR(made);
  return made;
}

static PyObject *run(PyObject *plan, PyObject **tensors, uint64_t *addresses) {
  PyObject *outputs = AT(plan, P_OUTPUTS), *results = PyTuple_New(LENGTH(outputs)), *workspace = NULL;
  bool ok = results;
  for (Py_ssize_t each = 0; ok && each < LENGTH(outputs); each++) {
    PyObject *output = ITEMS(outputs)[each], *result;
    int64_t place = INT(output, O_PLACE);
    if (tensors[place] == Py_None)
      result = allocate(plan, ITEMS(output) + O_LAYOUT, &addresses[place]);
    else if ((result = PyObject_CallOneArg(increment_version, tensors[place])))
      Py_SETREF(result, Py_NewRef(tensors[place]));
    PyTuple_SET_ITEM(results, each, result);
    ok = result;
  }
  if (ok && AT(plan, P_WORKSPACE) != Py_None)
    ok = workspace = allocate(plan, ITEMS(AT(plan, P_WORKSPACE)), &addresses[-1]);
  if (!(ok && launch_all(AT(plan, P_STEPS), AT(plan, P_STREAM), addresses))) Py_CLEAR(results);
  if (results && LENGTH(results) == 1) Py_SETREF(results, Py_NewRef(AT(results, 0)));
  Py_XDECREF(workspace);
  return results;
}

static PyObject *run_or_decline(PyObject *plan, PyObject *tensors, Memory *memory) {
  memory->addresses[0] = 0;
  if (plan && may_run(plan, ITEMS(tensors), memory)) return run(plan, ITEMS(tensors), memory->addresses + 1);
  return decline() == FAILED ? NULL : Py_NewRef(Py_None);
}

// run_plan(table, tensors, *others) gives what the call's plan wrote, or None if it launched nothing.
METHOD(run_plan) {
  Memory memory;
  PyObject *plan = look_up(args[0], key_of_call(args + 1, count - 1, &memory));
  PyObject *results = run_or_decline(plan, args[1], &memory);
  Py_XDECREF(plan);
  return results;
}

// add_plan(table, plan, tensors, *others) is `run_plan`, after making this the plan of such calls.
METHOD(add_plan) {
  Memory memory;
  PyObject *key = key_of_call(args + 2, count - 2, &memory);
  bool added = key && !PyDict_SetItem(args[0], key, args[1]);
  Py_XDECREF(key);
  return run_or_decline(added ? args[1] : NULL, args[2], &memory);
}

// ---- Decorated kernels

enum { F_SERIAL, F_PLACES, F_DEFAULTS, F_MISSING, F_MODES, F_STAR, F_DEVICE, F_DESCRIBE };  // a signature
enum { D_GUARDS, D_OWN, D_NAMES, D_NAMED, D_STREAM, D_DEVICE, D_KERNEL, D_RUN, D_FIXED, D_COMPILED };
enum { W_DIRECT, W_GUARDS, W_NOTES };  // the first fields of a decision
enum { G_TEST, G_OWNER, G_NAME, G_EXPECTED };
enum { ITEM_IS, ITEM_EQUALS, ATTRIBUTE_EQUALS, NO_HOOK };

// It tells apart at least what Triton compiles apart. `describe` speaks for the types that are not known here.
static bool add_argument(Key *key, PyObject *value, int mode, PyObject *describe) {
  int64_t number;
  Tensor tensor;
  if (mode & CONSTANT || value == Py_None) return add_value(key, value);
  if (is_int64(value, &number)) {
    if (mode & (EXACT | SIZES)) return add_value(key, value);
    int one = mode & SPECIALISED && number == 1, aligned = mode & ALIGNED && number % ALIGNMENT == 0;
    return add(key, INTEGER | one << 8 | aligned << 9 | (number == (int32_t)number) << 10);
  }
  if (read_tensor(value, &tensor) && !(mode & RANGED && PyObject_HasAttr(value, s_ptr_range)))
    return add_tensor(key, &tensor, mode, &number);
  if (PyBool_Check(value)) return mode & (EXACT | SIZES) ? add_value(key, value) : add(key, BOOLEAN);
  if (PyFloat_CheckExact(value)) return mode & EXACT ? add_object(key, value) : add(key, FLOAT);
  if (PyTuple_CheckExact(value)) {
    bool ok = add(key, TUPLE | LENGTH(value) << 8);
    mode = (mode & (EXACT | RANGED)) | SPECIALISED | ALIGNED;
    for (Py_ssize_t place = 0; ok && place < LENGTH(value); place++)
      ok = add_argument(key, AT(value, place), mode, describe);
    return ok;
  }
  return add_new_object(key, PyObject_CallFunction(describe, "Oi", value, mode));
}

// Fills `values` with borrowed references, but for the tuple of a `*` parameter, which `rest` owns.
static PyObject *key_of_launch(PyObject *signature, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                               PyObject **values, PyObject **rest) {
  PyObject *defaults = AT(signature, F_DEFAULTS), *device = PyObject_CallNoArgs(AT(signature, F_DEVICE));
  Py_ssize_t total = LENGTH(defaults), star = INT(signature, F_STAR);
  Py_ssize_t positional = star >= 0 && count > star ? star : count;
  Key key;
  key.count = 0, key.objects = NULL;
  bool ok = device && positional <= total && add(&key, INT(signature, F_SERIAL)) && add_value(&key, device);
  Py_XDECREF(device);
  for (Py_ssize_t place = 0; ok && place < total; place++) values[place] = place < positional ? args[place] : NULL;
  if (ok && star >= 0) {
    ok = values[star] = *rest = PyTuple_New(count - positional);
    for (Py_ssize_t place = positional; ok && place < count; place++)
      PyTuple_SET_ITEM(*rest, place - positional, Py_NewRef(args[place]));
  }
  for (Py_ssize_t each = 0; ok && keywords && each < LENGTH(keywords); each++) {
    PyObject *name = AT(keywords, each), *value = args[count + each];
    PyObject *found = PyDict_GetItem(AT(signature, F_PLACES), name);
    if (found) {
      Py_ssize_t place = PyLong_AsSsize_t(found);
      ok = !values[place];
      values[place] = value;
    } else {  // a compiler option, which may be a dict
      ok = add_object(&key, name) &&
           (PyLong_Check(value) ? add_value(&key, value) : add_new_object(&key, PyObject_Repr(value)));
    }
  }
  ok = ok && add(&key, MISSING);  // ends the options
  for (Py_ssize_t place = 0; ok && place < total; place++) {
    if (!values[place]) {  // a config may replace a default, but not an argument
      values[place] = AT(defaults, place);
      ok = add(&key, DEFAULT);
    }
    int mode = PyBytes_AS_STRING(AT(signature, F_MODES))[place];
    ok = ok && (values[place] == AT(signature, F_MISSING)
                    ? add(&key, MISSING)
                    : add_argument(&key, values[place], mode, AT(signature, F_DESCRIBE)));
  }
  return finish(&key, ok);
}

// bind(signature, *args, **kwargs) gives the call's key, and every parameter's value in order.
METHOD_WITH_KEYWORDS(bind) {
  PyObject *values[MOST_VALUES], *rest = NULL;
  PyObject *key = key_of_launch(args[0], args + 1, count - 1, keywords, values, &rest);
  PyObject *list = key ? PyList_New(LENGTH(AT(args[0], F_DEFAULTS))) : NULL;
  for (Py_ssize_t place = 0; list && place < LENGTH(list); place++)
    PyList_SET_ITEM(list, place, Py_NewRef(values[place]));
  PyObject *both = list ? PyTuple_Pack(2, key, list) : NULL;
  if (!both && !PyErr_Occurred()) PyErr_SetString(PyExc_TypeError, "the arguments do not suit the kernel");
  Py_XDECREF(key);
  Py_XDECREF(list);
  Py_XDECREF(rest);
  return both;
}

static bool holds(PyObject *guard) {
  PyObject *owner = AT(guard, G_OWNER), *name = AT(guard, G_NAME), *expected = AT(guard, G_EXPECTED), *found;
  long long test = INT(guard, G_TEST);
  if (test >= ATTRIBUTE_EQUALS) found = PyObject_GetAttr(owner, name);
  else if (!PyDict_CheckExact(owner)) found = PyObject_CallMethodOneArg(owner, s_get, name);
  else found = Py_XNewRef(PyDict_GetItem(owner, name) ?: Py_None);
  if (found && test == NO_HOOK && found != Py_None) {  // it must be an empty chain of hooks
    Py_SETREF(found, PyObject_GetAttr(found, s_calls));
    return !is_true(found);
  }
  bool same = found == expected || (found && test != ITEM_IS && PyObject_RichCompareBool(found, expected, Py_EQ) == 1);
  Py_XDECREF(found);
  return same;
}

static bool all_hold(PyObject *guards) {
  for (Py_ssize_t each = 0; each < LENGTH(guards); each++)
    if (!holds(ITEMS(guards)[each])) return false;
  return true;
}

// Gives a new reference to the grid. A function gets the values in a new dict, `named`, and Triton launches with
// what it leaves there.
static PyObject *grid_of(PyObject *direct, PyObject *grid, PyObject **values, PyObject **named) {
  if (!PyCallable_Check(grid)) return Py_NewRef(grid);
  PyObject *names = AT(direct, D_NAMES);
  Py_ssize_t count = LENGTH(names), at = 0;
  if (!(*named = PyDict_Copy(AT(direct, D_NAMED)))) return NULL;
  for (Py_ssize_t place = 0; place < count; place++)
    if (PyDict_SetItem(*named, AT(names, place), values[place])) return NULL;
  grid = PyObject_CallOneArg(grid, *named);
  if (PyDict_GET_SIZE(*named) >= count)
    for (Py_ssize_t place = 0; place < count; place++) PyDict_Next(*named, &at, NULL, &values[place]);
  return grid;
}

// `call` holds the values after room for the arguments that Triton's launcher takes before them.
enum { HEAD = 9, STREAM = 3, FIXED = 4 };

static PyObject *launch_direct(PyObject *direct, PyObject *given_grid, PyObject **call) {
  PyObject **values = call + HEAD, *own = AT(direct, D_OWN), *kernel = AT(direct, D_KERNEL);
  Py_ssize_t count = LENGTH(AT(direct, D_NAMES));
  for (Py_ssize_t each = 0; each < LENGTH(own); each++) values[INT(AT(own, each), 0)] = AT(AT(own, each), 1);
  memcpy(call + FIXED, ITEMS(AT(direct, D_FIXED)), (HEAD - FIXED) * sizeof *call);
  memset(call, 0, FIXED * sizeof *call);
  call[STREAM] = PyObject_CallOneArg(AT(direct, D_STREAM), AT(direct, D_DEVICE));
  PyObject *named = NULL, *grid = call[STREAM] ? grid_of(direct, given_grid, values, &named) : NULL;
  Py_ssize_t axes = grid ? PyObject_Length(grid) : -1;
  bool ok = axes >= 0;
  for (int axis = 0; ok && axis < 3; axis++)
    ok = call[axis] = axis && axis >= axes ? PyLong_FromLong(1) : PySequence_GetItem(grid, axis);
  Outcome outcome = !ok ? FAILED : kernel == Py_None ? DECLINED : launch(kernel, call, values, count, NULL);
  if (outcome == DECLINED && (outcome = decline()) == DECLINED) {
    PyObject *result = PyObject_Vectorcall(AT(direct, D_RUN), call, HEAD + count, NULL);
    outcome = result ? DONE : FAILED;
    Py_XDECREF(result);
  }
  for (int place = 0; place < FIXED; place++) Py_XDECREF(call[place]);
  Py_XDECREF(grid);
  Py_XDECREF(named);
  return outcome == DONE ? Py_NewRef(AT(direct, D_COMPILED)) : NULL;
}

// launch_bound(direct, values, grid) gives the compiled kernel, or None if only Triton's own path will do.
METHOD(launch_bound) {
  PyObject *call[HEAD + MOST_VALUES];
  if (!all_hold(AT(args[0], D_GUARDS))) return decline() == FAILED ? NULL : Py_NewRef(Py_None);
  memcpy(call + HEAD, ITEMS(args[1]), LENGTH(args[1]) * sizeof *call);
  return launch_direct(args[0], args[2], call);
}

// on_grid(signature, decisions, otherwise, grid, *args, **kwargs) leaves all but a warm call to `otherwise`.
METHOD_WITH_KEYWORDS(on_grid) {
  PyObject *call[HEAD + MOST_VALUES], *rest = NULL, *result = NULL;
  if (count < 4) return PyObject_Vectorcall(args[2], args + 3, count - 3, keywords);
  PyObject *warm = look_up(args[1], key_of_launch(args[0], args + 4, count - 4, keywords, call + HEAD, &rest));
  PyObject *direct = warm ? AT(warm, W_DIRECT) : Py_None;
  if (PyTuple_Check(direct) && all_hold(AT(warm, W_GUARDS)) && all_hold(AT(direct, D_GUARDS))) {
    PyObject *notes = AT(warm, W_NOTES);  // attributes to set
    bool ok = true;
    for (Py_ssize_t each = 0; ok && each < LENGTH(notes); each++)
      ok = !PyObject_SetAttr(AT(AT(notes, each), 0), AT(AT(notes, each), 1), AT(AT(notes, each), 2));
    if (ok) result = launch_direct(direct, args[3], call);
  } else if (decline() == DECLINED) {
    result = PyObject_Vectorcall(args[2], args + 3, count - 3, keywords);
  }
  Py_XDECREF(warm);
  Py_XDECREF(rest);
  return result;
}

#define ENTRY(name, flags) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL | flags, NULL}
static PyMethodDef methods[] = {
    ENTRY(use_torch, 0), ENTRY(use_driver, 0), ENTRY(launch_kernel, 0),
    ENTRY(launch_steps, 0), ENTRY(add_plan, 0), ENTRY(run_plan, 0), ENTRY(describe_call, 0), ENTRY(run_steps, 0),
    ENTRY(bind, METH_KEYWORDS), ENTRY(launch_bound, 0), ENTRY(on_grid, METH_KEYWORDS),
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernelpick_launcher", NULL, -1, methods};

PyMODINIT_FUNC PyInit_kernelpick_launcher(void) {
#define INTERN(name) (s_##name = PyUnicode_InternFromString(#name))
  bool ok = INTERN(data_ptr) && INTERN(is_neg) && INTERN(is_nested) && INTERN(ptr_range) && INTERN(calls) &&
            INTERN(get) && INTERN(dtype) && INTERN(device);
  return ok ? PyModule_Create(&definition) : NULL;
}
