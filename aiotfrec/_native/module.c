/* The extension module, and the binding of the framing. */
#include "binding.h" /* first, since Python.h picks the features of the system's headers */

#include <stdlib.h>
#include <unistd.h>

#include "crc32c.h"
#include "framing.h"
#include "template.h"
#include "varint.h"

static bool check_position(Py_buffer *view, Py_ssize_t position, Py_ssize_t lowest) {
    if (position >= lowest && position <= view->len) return true;
    PyBuffer_Release(view);
    PyErr_SetString(PyExc_ValueError, "the position is outside the buffer");
    return false;
}

PyObject *tfr_found_value(const tfr_found *found) {
    return Py_BuildValue("y#ni", found->starts ? (const char *)found->starts : "", (Py_ssize_t)(found->count * 8),
                         (Py_ssize_t)found->position, (int)found->status);
}

static PyObject *scan(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer view;
    Py_ssize_t start;
    unsigned long long max_record_bytes;
    int check_payloads;
    if (!PyArg_ParseTuple(args, "y*nKp", &view, &start, &max_record_bytes, &check_payloads) ||
        !check_position(&view, start, -1))
        return NULL;
    tfr_span span = tfr_span_of(&view);
    PyThreadState *state = tfr_unlock_for(span.size - (size_t)(start < 0 ? 0 : start));
    tfr_found found = {.position = start < 0 ? tfr_first_header(span) : (size_t)start};
    bool good = tfr_scan_all(span, max_record_bytes, check_payloads, &found);
    tfr_relock(state);
    PyBuffer_Release(&view);
    PyObject *result = good ? tfr_found_value(&found) : PyErr_NoMemory();
    free(found.starts);
    return result;
}

/* Verify the whole records in `data` that start before `stop`. Return their bytes. */
static size_t count_records(tfr_span data, uint64_t stop, uint64_t max_record_bytes, size_t *records) {
    int64_t starts[256];
    size_t position = 0;
    for (tfr_status status = TFR_FULL; status == TFR_FULL;) {
        size_t count = 0;
        status = tfr_scan(data, &position, max_record_bytes, true, starts, sizeof starts / sizeof *starts, &count);
        for (size_t i = 0; i < count; i++, ++*records)
            if ((uint64_t)starts[i] >= stop) return (size_t)starts[i];
    }
    return position;
}

static PyObject *fast_verify(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer view;
    int fd;
    long long position, stop;
    unsigned long long max_record_bytes;
    if (!PyArg_ParseTuple(args, "iw*LLK", &fd, &view, &position, &stop, &max_record_bytes)) return NULL;
    size_t records = 0;
    Py_BEGIN_ALLOW_THREADS
    for (size_t used = 1; used && position < stop; position += (long long)used) {
        ssize_t size = pread(fd, view.buf, (size_t)view.len, (off_t)position);
        if (size <= 0) break;
        used = count_records((tfr_span){view.buf, (size_t)size}, (uint64_t)(stop - position), max_record_bytes, &records);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&view);
    return Py_BuildValue("Ln", position, (Py_ssize_t)records);
}

static PyObject *find_header(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer view;
    Py_ssize_t start;
    if (!PyArg_ParseTuple(args, "y*n", &view, &start) || !check_position(&view, start, 0)) return NULL;
    tfr_span span = tfr_span_of(&view);
    PyThreadState *state = tfr_unlock_for(span.size - (size_t)start);
    size_t found = tfr_find_header(span, (size_t)start);
    tfr_relock(state);
    PyBuffer_Release(&view);
    return PyLong_FromSsize_t(found == span.size ? -1 : (Py_ssize_t)found);
}

int tfr_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
    if (!*type) *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type ? PyModule_AddType(module, *type) : -1;
}

void tfr_free_object(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF((PyObject *)type);
}

static PyMethodDef methods[] = {
    {"scan", scan, METH_VARARGS, NULL},
    {"read_ranges", tfr_py_read_ranges, METH_VARARGS, NULL},
    {"fast_verify", fast_verify, METH_VARARGS, NULL},
    {"find_header", find_header, METH_VARARGS, NULL},
    {"payloads", tfr_py_payloads, METH_O, NULL},
    {"compile_schema", tfr_py_compile_schema, METH_VARARGS, NULL},
    {"decode_job", tfr_py_decode_job, METH_VARARGS, NULL},
    {"read_job", tfr_py_read_job, METH_VARARGS, NULL},
    {"frame_rows", tfr_py_frame_rows, METH_VARARGS, NULL},
    {"best_fit", tfr_py_best_fit, METH_VARARGS, NULL},
    {"fill_packed", tfr_py_fill_packed, METH_VARARGS, NULL},
    {"gather", tfr_py_gather, METH_VARARGS, NULL},
    {"permute", tfr_py_permute, METH_VARARGS, NULL},
    {"schedule_mix", tfr_py_schedule_mix, METH_VARARGS, NULL},
    {"resize", tfr_py_resize, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static int set_up(PyObject *module) {
    tfr_crc32c_init();
    tfr_varint_init();
    tfr_template_init();
    if (tfr_add_memory_types(module) || tfr_add_job_type(module) || tfr_add_workers_type(module)) return -1;
    return PyModule_AddStringConstant(module, "crc_routine", tfr_crc32c_name);
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, (void *)set_up},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kernels", .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit_kernels(void) { return PyModuleDef_Init(&definition); }
