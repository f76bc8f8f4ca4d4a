/* The types Heap and Block. */
#include "binding.h"

typedef struct {
    PyObject_HEAD
    tfr_heap *heap;
} Heap;

typedef struct {
    PyObject_HEAD
    tfr_block block;
    size_t size;
} Block;

static PyTypeObject *heap_type, *block_type;

static PyObject *new_heap(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    unsigned long long keep_bytes;
    Heap *self = PyArg_ParseTuple(args, "K", &keep_bytes) ? (Heap *)PyType_GenericAlloc(type, 0) : NULL;
    if (self && !(self->heap = tfr_heap_new((size_t)keep_bytes))) return Py_DECREF((PyObject *)self), PyErr_NoMemory();
    return (PyObject *)self;
}

static PyObject *close_heap(Heap *self, PyObject *Py_UNUSED(nothing)) {
    tfr_heap_close(self->heap);
    Py_RETURN_NONE;
}

static PyObject *keep(Heap *self, PyObject *bytes) {
    size_t keep_bytes = PyLong_AsSize_t(bytes);
    if (PyErr_Occurred()) return NULL;
    tfr_heap_keep(self->heap, keep_bytes);
    Py_RETURN_NONE;
}

static PyObject *peak_bytes(Heap *self, PyObject *Py_UNUSED(nothing)) { return PyLong_FromSize_t(tfr_heap_peak(self->heap)); }

static void free_heap(Heap *self) {
    if (self->heap) tfr_heap_close(self->heap), tfr_heap_release(self->heap);
    tfr_free_object((PyObject *)self);
}

bool tfr_heap_of(PyObject *object, tfr_heap **heap) {
    *heap = Py_IS_TYPE(object, heap_type) ? ((Heap *)object)->heap : NULL;
    return *heap || object == Py_None || (PyErr_SetString(PyExc_TypeError, "expected a Heap or None"), false);
}

PyObject *tfr_block_object(tfr_block *block, size_t size) {
    Block *self = (Block *)PyType_GenericAlloc(block_type, 0);
    if (self) self->block = *block, self->size = size, *block = (tfr_block){0};
    return (PyObject *)self;
}

static int get_buffer(Block *self, Py_buffer *view, int flags) {
    static uint64_t nothing;
    void *data = self->block.data ? self->block.data : (void *)&nothing;
    return PyBuffer_FillInfo(view, (PyObject *)self, data, (Py_ssize_t)self->size, 0, flags);
}

static void free_block(Block *self) {
    tfr_block_free(&self->block);
    tfr_free_object((PyObject *)self);
}

int tfr_add_memory_types(PyObject *module) {
    static PyMethodDef methods[] = {{"close", (PyCFunction)close_heap, METH_NOARGS, NULL},
                                    {"keep", (PyCFunction)keep, METH_O, NULL},
                                    {"peak_bytes", (PyCFunction)peak_bytes, METH_NOARGS, NULL},
                                    {NULL, NULL, 0, NULL}};
    static PyType_Slot of_heap[] = {{Py_tp_new, new_heap}, {Py_tp_dealloc, free_heap}, {Py_tp_methods, methods}, {0, NULL}};
    static PyType_Slot of_block[] = {{Py_bf_getbuffer, get_buffer}, {Py_tp_dealloc, free_block}, {0, NULL}};
    static PyType_Spec heap = {"aiotfrec._native.kernels.Heap", sizeof(Heap), 0, Py_TPFLAGS_DEFAULT, of_heap};
    static PyType_Spec block = {"aiotfrec._native.kernels.Block", sizeof(Block), 0,
                                Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, of_block};
    return tfr_add_type(module, &heap, &heap_type) ? -1 : tfr_add_type(module, &block, &block_type);
}
