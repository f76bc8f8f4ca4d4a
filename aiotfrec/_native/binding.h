/* What the files of the Python binding share. kernels.pyi documents the functions. */
#ifndef TFR_BINDING_H
#define TFR_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "common.h"

/* The payloads of one call, and the references that keep their memory alive. */
typedef struct {
    tfr_span *spans;
    size_t count;
    PyObject *owner;
    Py_buffer *views;
    size_t view_count;
} tfr_records;

/* Take a list of bytes, or a list of (buffers, refs). On failure an exception is set.
 * Either way the caller zeroes `records` first and releases it afterwards. */
bool tfr_records_acquire(tfr_records *records, PyObject *source);
void tfr_records_release(tfr_records *records);

/* Copy spans into a list of bytes. Where span i has no data, take fill[i % len(fill)]. */
PyObject *tfr_bytes_list(const tfr_span *spans, size_t count, PyObject *fill);

PyObject *tfr_py_compile_schema(PyObject *module, PyObject *args);
PyObject *tfr_py_decode(PyObject *module, PyObject *args);

#endif
