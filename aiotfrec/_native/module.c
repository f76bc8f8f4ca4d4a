/* The extension module, and the binding of the framing. */
#include <stdlib.h>

#include "binding.h"
#include "crc32c.h"
#include "framing.h"

/* Below this, giving up the GIL and waiting for it again costs more than the work. */
#define UNLOCKED_BYTES (64 * 1024)

static bool open_span(Py_buffer *view, Py_ssize_t position, tfr_span *span) {
    *span = (tfr_span){view->buf, (size_t)view->len};
    if (position >= 0 && position <= view->len) return true;
    PyBuffer_Release(view);
    PyErr_SetString(PyExc_ValueError, "the position is outside the buffer");
    return false;
}

static PyObject *scan(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer view;
    Py_ssize_t start;
    unsigned long long max_record_bytes;
    int check_payloads;
    tfr_span span;
    if (!PyArg_ParseTuple(args, "y*nKp", &view, &start, &max_record_bytes, &check_payloads) ||
        !open_span(&view, start, &span))
        return NULL;
    size_t position = (size_t)start, count = 0, capacity = 1024;
    int64_t *starts = NULL, *grown;
    tfr_status status = TFR_FULL;
    PyThreadState *state = span.size - position >= UNLOCKED_BYTES ? PyEval_SaveThread() : NULL;
    while (status == TFR_FULL && (grown = realloc(starts, (capacity *= 4) * sizeof *starts)))
        status = tfr_scan(span, &position, max_record_bytes, check_payloads, starts = grown, capacity, &count);
    if (state) PyEval_RestoreThread(state);
    PyBuffer_Release(&view);
    PyObject *result = status == TFR_FULL ? PyErr_NoMemory()
                                          : Py_BuildValue("y#ni", (const char *)starts, (Py_ssize_t)(count * 8),
                                                          (Py_ssize_t)position, (int)status);
    free(starts);
    return result;
}

static PyObject *find_header(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer view;
    Py_ssize_t start;
    tfr_span span;
    if (!PyArg_ParseTuple(args, "y*n", &view, &start) || !open_span(&view, start, &span)) return NULL;
    PyThreadState *state = span.size - (size_t)start >= UNLOCKED_BYTES ? PyEval_SaveThread() : NULL;
    size_t found = tfr_find_header(span, (size_t)start);
    if (state) PyEval_RestoreThread(state);
    PyBuffer_Release(&view);
    return PyLong_FromSsize_t(found == span.size ? -1 : (Py_ssize_t)found);
}

static PyObject *payloads(PyObject *Py_UNUSED(module), PyObject *source) {
    tfr_records records = {0};
    PyObject *list = tfr_records_acquire(&records, source) ? tfr_bytes_list(records.spans, records.count, NULL) : NULL;
    tfr_records_release(&records);
    return list;
}

static PyMethodDef methods[] = {
    {"scan", scan, METH_VARARGS, NULL},
    {"find_header", find_header, METH_VARARGS, NULL},
    {"payloads", payloads, METH_O, NULL},
    {"compile_schema", tfr_py_compile_schema, METH_VARARGS, NULL},
    {"decode", tfr_py_decode, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kernels", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit_kernels(void) {
    tfr_crc32c_init();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "crc_routine", tfr_crc32c_name) < 0) Py_CLEAR(module);
    return module;
}
