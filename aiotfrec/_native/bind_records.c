/* From Python objects to spans, and back. */
#include "binding.h"
#include "copy.h"
#include "framing.h"

static bool fail(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static bool reserve(tfr_records *records, size_t more) {
    tfr_span *spans = PyMem_Realloc(records->spans, (records->count + more + 1) * sizeof *spans);
    if (!spans) return PyErr_NoMemory(), false;
    records->spans = spans;
    return true;
}

static bool add_bytes(tfr_records *records, Py_ssize_t count) {
    if (!reserve(records, (size_t)count)) return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        char *data;
        Py_ssize_t size;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(records->owner, i), &data, &size) < 0) return false;
        records->spans[records->count++] = (tfr_span){(const uint8_t *)data, (size_t)size};
    }
    return true;
}

/* A ref is a buffer's index << 32 | the offset of a header in it. The span that is added runs
 * from there to the buffer's end. Of a window's many buffers only those in use are opened. */
static bool add_frames(tfr_records *records, PyObject *buffers, const Py_buffer *refs) {
    size_t count = (size_t)refs->len / 8, buffer_count = (size_t)PyList_Size(buffers);
    size_t most = records->view_count + (count < buffer_count ? count : buffer_count);
    Py_buffer *views = PyMem_Realloc(records->views, (most + 1) * sizeof *views);
    if (!views) return PyErr_NoMemory(), false;
    records->views = views;
    Py_buffer **opened = PyMem_Calloc(buffer_count + 1, sizeof *opened);
    bool good = opened ? reserve(records, count) : (PyErr_NoMemory(), false);
    for (size_t i = 0; good && i < count; i++) {
        uint64_t ref = tfr_load64((const uint8_t *)refs->buf + 8 * i);
        size_t index = (size_t)(ref >> 32), start = (uint32_t)ref;
        if (!(good = index < buffer_count || fail("a ref names no buffer"))) break;
        if (!opened[index]) {
            PyObject *buffer = PyList_GetItem(buffers, (Py_ssize_t)index);
            if (!(good = buffer && PyObject_GetBuffer(buffer, &views[records->view_count], PyBUF_SIMPLE) == 0)) break;
            opened[index] = &views[records->view_count++];
        }
        size_t size = (size_t)opened[index]->len;
        if (!(good = start <= size || fail("a ref is outside its buffer"))) break;
        records->spans[records->count++] = (tfr_span){(const uint8_t *)opened[index]->buf + start, size - start};
    }
    PyMem_Free(opened);
    return good;
}

bool tfr_records_acquire(tfr_records *records, PyObject *source) {
    /* A tuple of our own, since another thread may change a list while the GIL is released. */
    if (!(records->owner = PySequence_Tuple(source))) return false;
    Py_ssize_t count = PyTuple_Size(records->owner);
    if (count == 0 || !PyTuple_Check(PyTuple_GetItem(records->owner, 0))) return add_bytes(records, count);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *buffers;
        Py_buffer refs;
        if (!PyArg_ParseTuple(PyTuple_GetItem(records->owner, i), "O!y*", &PyList_Type, &buffers, &refs)) return false;
        bool good = add_frames(records, buffers, &refs);
        PyBuffer_Release(&refs);
        if (!good) return false;
    }
    return records->framed = true;
}

void tfr_records_release(tfr_records *records) {
    for (size_t i = 0; i < records->view_count; i++) PyBuffer_Release(&records->views[i]);
    PyMem_Free(records->views);
    PyMem_Free(records->spans);
    Py_XDECREF(records->owner);
    *records = (tfr_records){0};
}

typedef struct {
    uint8_t *to;
    tfr_span from;
} copy;

static PyObject *unfilled_bytes(tfr_span content, tfr_copies *copies) {
    size_t used = copies->count * sizeof(copy);
    if (!tfr_block_reserve(NULL, &copies->list, used, used + sizeof(copy), 8)) return PyErr_NoMemory();
    PyObject *item = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)content.size);
    if (!item) return NULL;
    ((copy *)(void *)copies->list.data)[copies->count++] = (copy){(uint8_t *)PyBytes_AsString(item), content};
    copies->bytes += content.size;
    return item;
}

PyObject *tfr_bytes_list(const tfr_span *spans, size_t count, PyObject *fill, PyObject *placed, tfr_copies *copies) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item;
        if (!spans[i].data) item = PySequence_GetItem(fill, (Py_ssize_t)i % PySequence_Size(fill));
        else if (spans[i].data == TFR_PLACED) item = PySequence_GetItem(placed, (Py_ssize_t)spans[i].size);
        else if (spans[i].size >= 256) item = unfilled_bytes(spans[i], copies);
        else item = PyBytes_FromStringAndSize((const char *)spans[i].data, (Py_ssize_t)spans[i].size);
        if (item) PyList_SetItem(list, (Py_ssize_t)i, item);
        else Py_CLEAR(list);
    }
    if (!list) tfr_block_free(&copies->list), *copies = (tfr_copies){0}; /* Some of their objects are gone. */
    return list;
}

void tfr_make_copies(tfr_copies *copies) {
    const copy *list = (const void *)copies->list.data;
    for (size_t i = 0; i < copies->count; i++) tfr_copy_out(list[i].to, list[i].from.data, list[i].from.size);
    tfr_copies_done();
    tfr_block_free(&copies->list);
    *copies = (tfr_copies){0};
}

PyObject *tfr_py_payloads(PyObject *Py_UNUSED(module), PyObject *source) {
    tfr_records records = {0};
    tfr_copies copies = {0};
    bool good = tfr_records_acquire(&records, source);
    for (size_t i = 0; good && records.framed && i < records.count; i++) {
        if (i + 16 < records.count) tfr_prefetch(records.spans[i + 16].data, 0);
        good = tfr_payload_at(records.spans[i], 0, &records.spans[i]) || fail("a frame is outside its buffer");
    }
    PyObject *list = good ? tfr_bytes_list(records.spans, records.count, NULL, NULL, &copies) : NULL;
    PyThreadState *state = tfr_unlock_for(copies.bytes);
    tfr_make_copies(&copies);
    tfr_relock(state);
    tfr_records_release(&records);
    return list;
}
