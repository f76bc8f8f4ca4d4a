/* What the files of the Python binding share. kernels.pyi documents the functions. */
#ifndef TFR_BINDING_H
#define TFR_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "framing.h"

/* Give up the GIL for work on this many bytes, unless getting it back would cost more than that. */
TFR_INLINE PyThreadState *tfr_unlock_for(size_t bytes) { return bytes >= 512 * 1024 ? PyEval_SaveThread() : NULL; }

TFR_INLINE void tfr_relock(PyThreadState *state) {
    if (state) PyEval_RestoreThread(state);
}

TFR_INLINE tfr_span tfr_span_of(const Py_buffer *view) { return (tfr_span){view->buf, (size_t)view->len}; }

/* The payloads of one call, and the references that keep their memory alive. */
typedef struct {
    tfr_span *spans;
    size_t count;
    bool framed; /* The spans still start at headers, and run to their buffers' ends. */
    PyObject *owner;
    Py_buffer *views;
    size_t view_count;
} tfr_records;

/* Take a list of bytes, or a list of (buffers, refs). On failure an exception is set.
 * Either way the caller zeroes `records` first and releases it afterwards. */
bool tfr_records_acquire(tfr_records *records, PyObject *source);
void tfr_records_release(tfr_records *records);

/* Narrow the spans to the payloads. It reads every record, and so is apart: it needs no GIL.
 * False if a frame leaves its buffer; raise tfr_frame_error() then. */
bool tfr_records_unframe(tfr_records *records);

/* Copy spans into a list of bytes. Where span i has no data, take fill[i % len(fill)]. */
PyObject *tfr_bytes_list(const tfr_span *spans, size_t count, PyObject *fill);

/* The outcome of a scan, as Python gets it. */
PyObject *tfr_found_value(const tfr_found *found);

PyObject *tfr_py_read_ranges(PyObject *module, PyObject *args);
PyObject *tfr_py_compile_schema(PyObject *module, PyObject *args);
PyObject *tfr_py_decode(PyObject *module, PyObject *args);
PyObject *tfr_py_frame_rows(PyObject *module, PyObject *args);
PyObject *tfr_py_best_fit(PyObject *module, PyObject *args);
PyObject *tfr_py_fill_packed(PyObject *module, PyObject *args);
PyObject *tfr_py_gather(PyObject *module, PyObject *args);
PyObject *tfr_py_permute(PyObject *module, PyObject *args);
PyObject *tfr_py_schedule_mix(PyObject *module, PyObject *args);
PyObject *tfr_py_resize(PyObject *module, PyObject *args);
PyObject *tfr_frame_error(void);

#endif
