/* The binding of the table encoder. */
#include "binding.h"
#include "encode.h"

enum { PRESENT, ROW_SPLITS, VALUES, VALUE_SPLITS, ARRAYS };

/* Say whether the view holds `count` + 1 splits that rise, and stay within [0, limit]. */
static bool splits_fit(const Py_buffer *view, Py_ssize_t count, Py_ssize_t limit) {
    const int64_t *splits = view->buf;
    if (count < 0 || view->len != 8 * (count + 1)) return false;
    bool good = splits[0] >= 0 && splits[count] <= limit;
    for (Py_ssize_t i = 0; i < count; i++) good &= splits[i] <= splits[i + 1];
    return good;
}

static bool parse_column(PyObject *fields, Py_ssize_t n, tfr_table_column *column, Py_buffer *views) {
    PyObject *key;
    int kind;
    if (!PyArg_ParseTuple(fields, "Siy*y*y*y*", &key, &kind, &views[PRESENT], &views[ROW_SPLITS], &views[VALUES],
                          &views[VALUE_SPLITS]))
        return false;
    Py_ssize_t size = views[VALUES].len;
    Py_ssize_t count = kind == TFR_BYTES ? views[VALUE_SPLITS].len / 8 - 1 : size / (kind == TFR_FLOAT ? 4 : 8);
    if (kind < TFR_BYTES || kind > TFR_INT64 || views[PRESENT].len != n || !splits_fit(&views[ROW_SPLITS], n, count) ||
        (kind == TFR_BYTES && !splits_fit(&views[VALUE_SPLITS], count, size)))
        return PyErr_Format(PyExc_ValueError, "column %R has invalid offsets", key), false;
    *column = (tfr_table_column){
        {(const uint8_t *)PyBytes_AsString(key), (size_t)PyBytes_Size(key)},
        (tfr_kind)kind, views[PRESENT].buf, views[ROW_SPLITS].buf, views[VALUES].buf, views[VALUE_SPLITS].buf,
    };
    return true;
}

static PyObject *frame_rows(const tfr_table_column *columns, size_t count, size_t n, int64_t *offsets) {
    tfr_measure_rows(columns, count, n, offsets);
    PyObject *frames = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)offsets[n]);
    if (!frames) return NULL;
    uint8_t *out = (uint8_t *)PyBytes_AsString(frames);
    PyThreadState *state = tfr_unlock_for((size_t)offsets[n]);
    tfr_frame_rows(columns, count, n, offsets, out);
    tfr_relock(state);
    return frames;
}

PyObject *tfr_py_frame_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *fields;
    Py_buffer offsets;
    if (!PyArg_ParseTuple(args, "O!w*", &PyTuple_Type, &fields, &offsets)) return NULL;
    size_t count = (size_t)PyTuple_Size(fields);
    Py_ssize_t n = offsets.len / 8 - 1;
    tfr_table_column *columns = PyMem_Calloc(count + 1, sizeof *columns);
    Py_buffer *views = PyMem_Calloc(ARRAYS * count + 1, sizeof *views);
    bool good = (columns && views) || PyErr_NoMemory();
    good = good && (n >= 0 || PyErr_Format(PyExc_ValueError, "offsets needs room for the end"));
    for (size_t c = 0; good && c < count; c++)
        good = parse_column(PyTuple_GetItem(fields, (Py_ssize_t)c), n, &columns[c], &views[ARRAYS * c]);
    PyObject *frames = good ? frame_rows(columns, count, (size_t)n, offsets.buf) : NULL;
    for (size_t i = 0; views && i < ARRAYS * count; i++) PyBuffer_Release(&views[i]);
    PyMem_Free(views);
    PyMem_Free(columns);
    PyBuffer_Release(&offsets);
    return frames;
}
