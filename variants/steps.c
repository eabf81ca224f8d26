// Runs the steps of a trace, which steps.py lays out. It is built as the first part of launcher.c's module.
//
// Each step has a Python function that defines it. Integers of 64 bits only take a shorter way to the same value.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#define NOT_AN_INTEGER INT64_MIN

enum { CALL, ADD, SUBTRACT, MULTIPLY, FLOOR_DIVIDE, REMAINDER, LESS, EQUAL, LEAST, MOST, GUARD, NEW_TUPLE, NEW_LIST, UPDATED };
enum { T_CODE, T_CONSTANTS, T_SIZES, T_STEPS };  // the table's fields; a last one keeps the constants alive

typedef struct { int64_t number; PyObject *object; } Value;  // a number gets its object when one is needed
typedef struct { int32_t opcode, function, count, operands[]; } Step;
typedef struct { Value *variables, *constants; } Values;  // a constant's place is negative

static inline Value *value_at(Values values, int32_t place) {
  return place < 0 ? values.constants + ~place : values.variables + place;
}

// Borrowed.
static inline PyObject *object_at(Values values, int32_t place) {
  Value *value = value_at(values, place);
  return value->object ? value->object : (value->object = PyLong_FromLongLong(value->number));
}

// Takes over the reference, and says whether there is one.
static bool set_value(Value *value, PyObject *object) {
  int overflow = 1;
  int64_t number = object && PyLong_CheckExact(object) ? PyLong_AsLongLongAndOverflow(object, &overflow) : 0;
  *value = (Value){overflow ? NOT_AN_INTEGER : number, object};
  return object;
}

// False if an operand or the result is not an integer of 64 bits.
static inline bool on_integers(const Step *step, Values values, Value *out) {
  int64_t a = value_at(values, step->operands[0])->number;
  if (a == NOT_AN_INTEGER) return false;
  for (int32_t each = 1; each < step->count; each++) {
    int64_t b = value_at(values, step->operands[each])->number;
    if (b == NOT_AN_INTEGER) return false;
    switch (step->opcode) {
      case ADD: if (__builtin_add_overflow(a, b, &a)) return false; break;
      case SUBTRACT: if (__builtin_sub_overflow(a, b, &a)) return false; break;
      case MULTIPLY: if (__builtin_mul_overflow(a, b, &a)) return false; break;
      case FLOOR_DIVIDE: if (b <= 0) return false; a = a / b - (a % b < 0); break;
      case REMAINDER: if (b <= 0) return false; a = a % b < 0 ? a % b + b : a % b; break;
      case LEAST: a = a < b ? a : b; break;
      case MOST: a = a > b ? a : b; break;
      default:
        *out = (Value){NOT_AN_INTEGER, Py_NewRef((step->opcode == LESS ? a < b : a == b) ? Py_True : Py_False)};
        return true;
    }
  }
  *out = (Value){a, NULL};
  return a != NOT_AN_INTEGER;
}

static inline bool plainly_passes(const Step *guard, Values values) {
  Value *found = value_at(values, guard->operands[0]), *passes = value_at(values, guard->operands[1]);
  return found->number == NOT_AN_INTEGER ? found->object == passes->object : found->number == passes->number;
}

static PyObject *on_objects(const Step *step, Values values) {
  PyObject *items[1 + step->count], *made;
  for (int32_t each = 0; each < step->count; each++)
    if (!(items[each] = object_at(values, step->operands[each]))) return NULL;
  switch (step->opcode) {
    case NEW_TUPLE:
    case NEW_LIST:
      made = step->opcode == NEW_LIST ? PyList_New(step->count) : PyTuple_New(step->count);
      for (int32_t each = 0; made && each < step->count; each++) PySequence_Fast_ITEMS(made)[each] = Py_NewRef(items[each]);
      return made;
    case UPDATED:
      made = PyDict_Copy(items[0]);
      for (int32_t each = 2; made && each < step->count; each++)
        if (PyDict_SetItem(made, PyTuple_GET_ITEM(items[1], each - 2), items[each])) Py_CLEAR(made);
      return made;
    default: return PyObject_Vectorcall(object_at(values, step->function), items, step->count, NULL);
  }
}

// run_steps(table, given, sizes)
static PyObject *run_steps(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  PyObject *table = args[0], *sizes = args[2], *result = NULL;
  Py_ssize_t inputs = PyLong_AsSsize_t(PyTuple_GET_ITEM(table, T_SIZES));
  Py_ssize_t total = 1 + inputs + PyLong_AsSsize_t(PyTuple_GET_ITEM(table, T_STEPS)), done = 0;
  if (!(PyTuple_Check(sizes) || PyList_Check(sizes)) || PySequence_Fast_GET_SIZE(sizes) != inputs)
    return PyErr_Format(PyExc_ValueError, "the trace takes %zd sizes", inputs);
  Value *variables = PyMem_Malloc(total * sizeof *variables);
  if (!variables) return PyErr_NoMemory();
  Values values = {variables, (Value *)PyBytes_AS_STRING(PyTuple_GET_ITEM(table, T_CONSTANTS))};
  for (; done <= inputs; done++)
    set_value(variables + done, Py_NewRef(done ? PySequence_Fast_GET_ITEM(sizes, done - 1) : args[1]));
  const Step *step = (const Step *)PyBytes_AS_STRING(PyTuple_GET_ITEM(table, T_CODE));
  for (bool going = true; going; step = (const Step *)(step->operands + step->count)) {
    Value *out = variables + done++;
    if (ADD <= step->opcode && step->opcode <= MOST && on_integers(step, values, out)) continue;
    if (step->opcode == GUARD && plainly_passes(step, values)) {
      *out = (Value){0, NULL};
      continue;
    }
    going = set_value(out, on_objects(step, values)) && done < total && (step->opcode != GUARD || out->object == Py_None);
    if (!going) result = Py_XNewRef(out->object);
  }
  for (Py_ssize_t place = 0; place < done; place++) Py_XDECREF(variables[place].object);
  PyMem_Free(variables);
  return result;
}
