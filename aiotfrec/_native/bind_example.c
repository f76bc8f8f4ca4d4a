/* The binding of the Example decoder. */
#include "binding.h"
#include "example.h"

#define CAPSULE "aiotfrec.schema"

typedef struct {
    tfr_schema schema;
    PyObject *slots;  /* the tuple that owns the keys and fills */
    PyObject **fills; /* borrowed from it */
} compiled;

static void free_compiled(compiled *self) {
    PyMem_Free((void *)self->schema.slots);
    PyMem_Free(self->schema.table);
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
    compiled *self = PyMem_Malloc(sizeof *self);
    if (!self) return PyErr_NoMemory();
    tfr_slot *slots = PyMem_Calloc(count + 1, sizeof *slots);
    *self = (compiled){
        {slots, count, PyMem_Calloc(table_size, sizeof(uint32_t)), table_size, read_lists, flag_unknown_keys},
        Py_NewRef(fields),
        PyMem_Calloc(count + 1, sizeof(PyObject *)),
    };
    bool good = (slots && self->schema.table && self->fills) || PyErr_NoMemory();
    for (size_t s = 0; good && s < count; s++)
        good = parse_slot(PyTuple_GetItem(fields, (Py_ssize_t)s), &slots[s], &self->fills[s]);
    PyObject *capsule = good ? PyCapsule_New(self, CAPSULE, destroy_capsule) : NULL;
    if (capsule) tfr_schema_index(&self->schema);
    else free_compiled(self);
    return capsule;
}

/* The Python side of one tfr_column. */
enum { VALUES, ROW_SPLITS, STEP_SPLITS, ARRAYS };
typedef struct {
    Py_buffer views[ARRAYS];
    tfr_span *spans; /* bytes values, until they become objects */
} output;

/* Have Python make an array: allocate(slot or -1 for splits, count). NULL on failure. */
static void *new_array(PyObject *allocate, Py_ssize_t slot, size_t count, size_t width, Py_buffer *view) {
    static uint64_t nothing; /* The kernel takes a NULL column to mean "only count". */
    PyObject *array = PyObject_CallFunction(allocate, "nn", slot, (Py_ssize_t)count);
    int status = array ? PyObject_GetBuffer(array, view, PyBUF_WRITABLE) : -1;
    Py_XDECREF(array);
    if (status < 0) return NULL;
    if ((size_t)view->len == count * width) return count ? view->buf : &nothing;
    PyErr_SetString(PyExc_ValueError, "allocate() returned an array of the wrong size");
    return NULL;
}

/* What a call asks for, besides its records. */
typedef struct {
    PyObject *allocate, *reserve;
    const char *padded; /* a flag for each of the first slots */
    Py_ssize_t padded_count, first_rows, batch_rows;
} request;

/* Ask Python's leave for bytes values: reserve(slot, count, content_bytes). False if it raised. */
static bool may_take(const request *call, size_t s, size_t count, size_t content_bytes) {
    PyObject *answer = PyObject_CallFunction(call->reserve, "nnn", (Py_ssize_t)s, (Py_ssize_t)count, (Py_ssize_t)content_bytes);
    Py_XDECREF(answer);
    return answer != NULL;
}

static bool new_values(const request *call, const tfr_slot *slot, size_t s, tfr_column *column, output *out) {
    if (slot->kind != TFR_BYTES || slot->layout == TFR_RAW)
        column->values = new_array(call->allocate, (Py_ssize_t)s, column->value_count, slot->width, &out->views[VALUES]);
    else if (may_take(call, s, column->value_count, 0) &&
             !(column->values = (uint8_t *)(out->spans = PyMem_Calloc(column->value_count + 1, sizeof(tfr_span)))))
        PyErr_NoMemory();
    return column->values != NULL;
}

static bool before_locate(const tfr_schema *schema, const request *call, size_t n, tfr_column *columns, output *outs) {
    for (size_t s = 0; s < schema->slot_count; s++) {
        const tfr_slot *slot = &schema->slots[s];
        if (slot->nullable && !(columns[s].missing = PyMem_Calloc(n + 1, 1))) return PyErr_NoMemory(), false;
        if (tfr_is_deferred(slot)) {
            if (!(columns[s].cells = PyMem_Calloc(n + 1, sizeof(tfr_span)))) return PyErr_NoMemory(), false;
            bool padded = (Py_ssize_t)s < call->padded_count && call->padded[s] && slot->kind != TFR_BYTES;
            if (padded && !(columns[s].widths = PyMem_Calloc(n + 1, sizeof(size_t)))) return PyErr_NoMemory(), false;
        } else if (slot->layout != TFR_KNOWN) {
            columns[s].value_count = n * slot->count;
            if (!new_values(call, slot, s, &columns[s], &outs[s])) return false;
        }
    }
    return true;
}

/* Run the second pass, if any column needs it. */
static bool fill(const tfr_schema *schema, const request *call, size_t n, tfr_column *columns, output *outs,
                 uint8_t *flags, unsigned *all) {
    PyObject *allocate = call->allocate;
    bool needed = false;
    for (size_t s = 0; s < schema->slot_count; s++) {
        const tfr_slot *slot = &schema->slots[s];
        tfr_column *column = &columns[s];
        if (!tfr_is_deferred(slot)) continue;
        needed = true;
        if (column->widths && !tfr_widen(column, n, (size_t)call->first_rows, (size_t)call->batch_rows))
            return PyErr_NoMemory(), false;
        if (!new_values(call, slot, s, column, &outs[s]) ||
            !(column->row_splits = new_array(allocate, -1, n + 1, 8, &outs[s].views[ROW_SPLITS])))
            return false;
        if (slot->layout == TFR_STEPS &&
            !(column->step_splits = new_array(allocate, -1, column->step_count + 1, 8, &outs[s].views[STEP_SPLITS])))
            return false;
    }
    if (needed) {
        Py_BEGIN_ALLOW_THREADS
        *all |= tfr_fill(schema, n, columns, flags);
        Py_END_ALLOW_THREADS
    }
    return true;
}

static PyObject *or_none(PyObject *object) { return object ? object : Py_None; }

static PyObject *bytes_values(const compiled *self, const request *call, size_t s, const tfr_span *spans, size_t count) {
    size_t content_bytes = 0;
    for (size_t i = 0; i < count; i++) content_bytes += spans[i].size;
    return may_take(call, s, 0, content_bytes) ? tfr_bytes_list(spans, count, self->fills[s]) : NULL;
}

static PyObject *collect(const compiled *self, const request *call, size_t n, const tfr_column *columns,
                         const output *outs) {
    PyObject *list = PyList_New((Py_ssize_t)self->schema.slot_count);
    for (size_t s = 0; list && s < self->schema.slot_count; s++) {
        const Py_buffer *views = outs[s].views;
        PyObject *values = outs[s].spans ? bytes_values(self, call, s, outs[s].spans, columns[s].value_count)
                                         : Py_NewRef(or_none(views[VALUES].obj));
        PyObject *item = Py_BuildValue("NOOy#", values, or_none(views[ROW_SPLITS].obj), or_none(views[STEP_SPLITS].obj),
                                       (const char *)columns[s].missing, (Py_ssize_t)n);
        if (item) PyList_SetItem(list, (Py_ssize_t)s, item);
        else Py_CLEAR(list);
    }
    return list;
}

static PyObject *decode(const compiled *self, tfr_records *records, const request *call, tfr_column *columns,
                        output *outs, uint8_t *flags) {
    size_t n = records->count;
    unsigned all = 0;
    bool unframed;
    if (!before_locate(&self->schema, call, n, columns, outs)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    if ((unframed = tfr_records_unframe(records))) all = tfr_locate(&self->schema, records->spans, n, columns, flags);
    Py_END_ALLOW_THREADS
    if (!unframed) return tfr_frame_error();
    if (!(all & TFR_NEEDS_FALLBACK) && !fill(&self->schema, call, n, columns, outs, flags, &all)) return NULL;
    PyObject *result = all & TFR_NEEDS_FALLBACK ? Py_NewRef(Py_None) : collect(self, call, n, columns, outs);
    return Py_BuildValue("Ny#", result, (const char *)flags, (Py_ssize_t)(all ? n : 0));
}

PyObject *tfr_py_decode(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule, *source, *result = NULL;
    request call = {.first_rows = 1, .batch_rows = 1};
    if (!PyArg_ParseTuple(args, "OOOO|y#nn", &capsule, &source, &call.allocate, &call.reserve, &call.padded,
                          &call.padded_count, &call.first_rows, &call.batch_rows))
        return NULL;
    if (call.first_rows < 1 || call.batch_rows < 1) return PyErr_Format(PyExc_ValueError, "a batch needs a row");
    const compiled *self = PyCapsule_GetPointer(capsule, CAPSULE);
    tfr_records records = {0};
    if (self && tfr_records_acquire(&records, source)) {
        size_t slot_count = self->schema.slot_count;
        tfr_column *columns = PyMem_Calloc(slot_count + 1, sizeof *columns);
        output *outs = PyMem_Calloc(slot_count + 1, sizeof *outs);
        uint8_t *flags = PyMem_Calloc(records.count + 1, 1);
        result = columns && outs && flags ? decode(self, &records, &call, columns, outs, flags) : PyErr_NoMemory();
        for (size_t s = 0; columns && outs && s < slot_count; s++) {
            for (int i = 0; i < ARRAYS; i++) PyBuffer_Release(&outs[s].views[i]);
            PyMem_Free(outs[s].spans);
            PyMem_Free(columns[s].cells);
            PyMem_Free(columns[s].widths);
            PyMem_Free(columns[s].missing);
        }
        PyMem_Free(columns);
        PyMem_Free(outs);
        PyMem_Free(flags);
    }
    tfr_records_release(&records);
    return result;
}
