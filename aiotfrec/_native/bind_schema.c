/* From Python's description of the features to a tfr_schema. */
#include "binding.h"

#define CAPSULE "aiotfrec.schema"

static void free_compiled(tfr_compiled *self) {
    PyMem_Free((void *)self->schema.slots);
    PyMem_Free(self->schema.table);
    PyMem_Free(self->schema.templates);
    PyMem_Free(self->fills);
    Py_DECREF(self->slots);
    PyMem_Free(self);
}

static void destroy_capsule(PyObject *capsule) { free_compiled(PyCapsule_GetPointer(capsule, CAPSULE)); }

static bool parse_slot(PyObject *fields, tfr_slot *slot, PyObject **fill) {
    PyObject *key;
    int is_list, kind, layout, required, nullable;
    Py_ssize_t count, width;
    long long min, max;
    if (!PyArg_ParseTuple(fields, "SpiinnLLppO", &key, &is_list, &kind, &layout, &count, &width, &min, &max,
                          &required, &nullable, fill))
        return false;
    if (kind == TFR_BYTES) width = layout == TFR_RAW ? 1 : (Py_ssize_t)sizeof(tfr_span);
    bool good = kind >= TFR_BYTES && kind <= TFR_INT64 && layout >= TFR_DENSE && layout <= TFR_KNOWN &&
                count >= 0 && count <= INT32_MAX &&
                (kind == TFR_BYTES || width == 4 || width == 8 || (kind == TFR_INT64 && (width == 1 || width == 2))) &&
                (layout != TFR_RAW || (kind == TFR_BYTES && required));
    bool has_fill = good && layout == TFR_DENSE && !required;
    if (has_fill && kind == TFR_BYTES) good = PyTuple_Check(*fill) && PyTuple_Size(*fill) == count;
    else if (has_fill) good = PyBytes_Check(*fill) && PyBytes_Size(*fill) == count * width;
    if (!good) return PyErr_SetString(PyExc_ValueError, "invalid slot"), false;
    *slot = (tfr_slot){
        .key = {(const uint8_t *)PyBytes_AsString(key), (size_t)PyBytes_Size(key)},
        .is_list = is_list, .kind = (tfr_kind)kind, .layout = (tfr_layout)layout,
        .count = (size_t)count, .width = (size_t)width, .min = min, .max = max, .required = required,
        .nullable = nullable,
        .fill = has_fill && kind != TFR_BYTES ? (const uint8_t *)PyBytes_AsString(*fill) : NULL,
    };
    return true;
}

PyObject *tfr_py_compile_schema(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *fields;
    int read_lists, flag_unknown_keys;
    if (!PyArg_ParseTuple(args, "O!pp", &PyTuple_Type, &fields, &read_lists, &flag_unknown_keys)) return NULL;
    size_t count = (size_t)PyTuple_Size(fields), table_size = 256;
    while (table_size < 8 * count) table_size *= 2; /* sparse, so that most unknown keys miss at once */
    tfr_compiled *self = PyMem_Malloc(sizeof *self);
    if (!self) return PyErr_NoMemory();
    tfr_slot *slots = PyMem_Calloc(count + 1, sizeof *slots);
    *self = (tfr_compiled){
        {slots, count, PyMem_Calloc(table_size, sizeof(uint32_t)), table_size,
         PyMem_Calloc(count + 1, sizeof(tfr_template)), read_lists, flag_unknown_keys},
        Py_NewRef(fields),
        PyMem_Calloc(count + 1, sizeof(PyObject *)),
    };
    bool good = (slots && self->schema.table && self->schema.templates && self->fills) || PyErr_NoMemory();
    for (size_t s = 0; good && s < count; s++)
        good = parse_slot(PyTuple_GetItem(fields, (Py_ssize_t)s), &slots[s], &self->fills[s]);
    PyObject *capsule = good ? PyCapsule_New(self, CAPSULE, destroy_capsule) : NULL;
    if (capsule) tfr_schema_index(&self->schema);
    else free_compiled(self);
    return capsule;
}

const tfr_compiled *tfr_compiled_of(PyObject *capsule) { return PyCapsule_GetPointer(capsule, CAPSULE); }
