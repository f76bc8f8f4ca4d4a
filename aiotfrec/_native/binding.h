/* What the files of the Python binding share. kernels.pyi documents the functions. */
#ifndef TFR_BINDING_H
#define TFR_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "framing.h"
#include "ranges.h"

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

/* The filling of new bytes objects, which needs no GIL since nobody else has seen them. Start with zeros. */
typedef struct {
    tfr_block list;
    size_t count, bytes;
} tfr_copies;

/* Make a list of bytes from spans, of which the large ones are left to `copies`. Where span i has no data, take
 * fill[i % len(fill)]; where it is TFR_PLACED, an item of the list `placed`. */
PyObject *tfr_bytes_list(const tfr_span *spans, size_t count, PyObject *fill, PyObject *placed, tfr_copies *copies);

/* Make the copies, and leave none. */
void tfr_make_copies(tfr_copies *copies);

/* A schema, and the Python objects behind it. */
typedef struct {
    tfr_schema schema;
    PyObject *slots;  /* the tuple that owns the keys and fills */
    PyObject **fills; /* borrowed from it */
} tfr_compiled;

const tfr_compiled *tfr_compiled_of(PyObject *capsule);

/* Give the first `size` bytes of a block to a new object with the buffer protocol. The block is then empty. */
PyObject *tfr_block_object(tfr_block *block, size_t size);

/* Get the heap of a Heap, or NULL for None. False, with an exception, for anything else. */
bool tfr_heap_of(PyObject *object, tfr_heap **heap);

/* The part of a Job that workers run. It is theirs until tfr_job_returned, which gives back the reference.
 * NULL, with an exception, if the object is no Job, or has no step to run. */
tfr_job *tfr_job_lent(PyObject *object);
PyObject *tfr_job_returned(tfr_job *job);
PyObject *tfr_job_object(tfr_job *job); /* borrowed */

/* Add the types to the module. Each returns 0, or -1 with an exception. */
int tfr_add_memory_types(PyObject *module);
int tfr_add_job_type(PyObject *module);
int tfr_add_workers_type(PyObject *module);
int tfr_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type);

/* The end of a tp_dealloc. */
void tfr_free_object(PyObject *object);

/* The outcome of a scan, as Python gets it. */
PyObject *tfr_found_value(const tfr_found *found);

PyObject *tfr_py_read_ranges(PyObject *module, PyObject *args);
PyObject *tfr_py_compile_schema(PyObject *module, PyObject *args);
PyObject *tfr_py_payloads(PyObject *module, PyObject *source);
PyObject *tfr_py_decode_job(PyObject *module, PyObject *args);
PyObject *tfr_py_read_job(PyObject *module, PyObject *args);
PyObject *tfr_py_frame_rows(PyObject *module, PyObject *args);
PyObject *tfr_py_best_fit(PyObject *module, PyObject *args);
PyObject *tfr_py_fill_packed(PyObject *module, PyObject *args);
PyObject *tfr_py_gather(PyObject *module, PyObject *args);
PyObject *tfr_py_permute(PyObject *module, PyObject *args);
PyObject *tfr_py_schedule_mix(PyObject *module, PyObject *args);
PyObject *tfr_py_resize(PyObject *module, PyObject *args);

#endif
