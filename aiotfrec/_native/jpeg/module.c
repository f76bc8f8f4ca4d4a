/* The second extension module, which is built where libjpeg-turbo is. turbo.pyi documents its functions. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>

#include "decode.h"

static PyObject *refuse(void) {
    PyErr_SetString(PyExc_ValueError, "the sizes do not match the buffers");
    return NULL;
}

/* Return the contents of a tuple of bytes, which stay in place for as long as the tuple lives. PyMem_Free it. */
static tfr_span *spans_of(PyObject *files, size_t count) {
    tfr_span *spans = PyMem_Calloc(count + 1, sizeof *spans);
    if (!spans) return PyErr_NoMemory(), NULL;
    for (size_t i = 0; i < count; i++) {
        char *data;
        Py_ssize_t size;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(files, (Py_ssize_t)i), &data, &size) < 0) return PyMem_Free(spans), NULL;
        spans[i] = (tfr_span){(const uint8_t *)data, (size_t)size};
    }
    return spans;
}

static PyObject *probe(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *files, *result = NULL;
    Py_buffer headers;
    if (!PyArg_ParseTuple(args, "O!w*", &PyTuple_Type, &files, &headers)) return NULL;
    size_t count = (size_t)PyTuple_Size(files);
    tfr_span *spans = NULL;
    if ((size_t)headers.len != count * sizeof(tfr_jpeg_header)) {
        refuse();
    } else if ((spans = spans_of(files, count))) {
        Py_BEGIN_ALLOW_THREADS
        for (size_t i = 0; i < count; i++) {
            tfr_jpeg_header header = tfr_jpeg_probe(spans[i]);
            memcpy((char *)headers.buf + i * sizeof header, &header, sizeof header);
        }
        Py_END_ALLOW_THREADS
        result = Py_NewRef(Py_None);
    }
    PyMem_Free(spans);
    PyBuffer_Release(&headers);
    return result;
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *files, *result = NULL;
    Py_buffer boxes, out, done;
    Py_ssize_t height, width, channels;
    Py_ssize_t factor_bytes;
    const char *factors;
    int cubic, planar;
    if (!PyArg_ParseTuple(args, "O!y*w*(nnn)(ppy#)w*", &PyTuple_Type, &files, &boxes, &out, &height, &width, &channels, &cubic,
                          &planar, &factors, &factor_bytes, &done))
        return NULL;
    tfr_form form = {.channels = (size_t)channels, .cubic = cubic, .planar = planar, .floats = factor_bytes > 0};
    size_t count = (size_t)PyTuple_Size(files);
    bool valid = height > 0 && height < 1 << 24 && width > 0 && width < 1 << 24 && (channels == 1 || channels == 3);
    size_t level_bytes = form.floats ? sizeof(float) : 1, each = form.floats ? form.channels * sizeof(float) : 0;
    valid = valid && (size_t)factor_bytes == 2 * each && (uintptr_t)out.buf % level_bytes == 0;
    if (valid) memcpy(form.scales, factors, each), memcpy(form.offsets, factors + each, each);
    size_t image_bytes = valid ? (size_t)height * (size_t)width * form.channels * level_bytes : 1;
    tfr_span *spans = NULL;
    if (!valid || (size_t)boxes.len != count * sizeof(tfr_jpeg_box) || (size_t)done.len != count ||
        (size_t)out.len / image_bytes != count) {
        refuse();
    } else if ((spans = spans_of(files, count))) {
        Py_BEGIN_ALLOW_THREADS
        tfr_jpeg_scratch scratch = {0};
        for (size_t i = 0; i < count; i++) {
            tfr_jpeg_box box;
            memcpy(&box, (const char *)boxes.buf + i * sizeof box, sizeof box);
            ((uint8_t *)done.buf)[i] = tfr_jpeg_decode(spans[i], box, (uint8_t *)out.buf + i * image_bytes, (size_t)width,
                                                       (size_t)height, &form, &scratch);
        }
        free(scratch.data);
        Py_END_ALLOW_THREADS
        result = Py_NewRef(Py_None);
    }
    PyMem_Free(spans);
    PyBuffer_Release(&boxes), PyBuffer_Release(&out), PyBuffer_Release(&done);
    return result;
}

static PyMethodDef methods[] = {
    {"probe", probe, METH_VARARGS, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

/* The module has no state, and each call has a decompressor of its own. */
static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "turbo", .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit_turbo(void) { return PyModuleDef_Init(&definition); }
