/* The type Workers. */
#include "binding.h"

#include <errno.h>
#include <unistd.h>

typedef struct {
    PyObject_HEAD
    tfr_workers *workers;
    pid_t process;
    bool closed;
} Workers;

static PyObject *new_workers(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Py_ssize_t threads;
    if (!PyArg_ParseTuple(args, "n", &threads)) return NULL;
    if (threads < 1) return PyErr_Format(PyExc_ValueError, "workers need a thread");
    Workers *self = (Workers *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->process = getpid();
    if ((self->workers = tfr_workers_new((size_t)threads))) return (PyObject *)self;
    PyErr_SetFromErrno(PyExc_OSError);
    return Py_DECREF((PyObject *)self), NULL;
}

static void drop(tfr_job *jobs) {
    for (tfr_job *next; jobs; jobs = next) next = jobs->next, Py_DECREF(tfr_job_returned(jobs));
}

static PyObject *submit(Workers *self, PyObject *args) {
    PyObject *jobs;
    int urgent, quiet;
    if (!PyArg_ParseTuple(args, "O!pp", &PyTuple_Type, &jobs, &urgent, &quiet)) return NULL;
    if (self->closed) return PyErr_Format(PyExc_RuntimeError, "the workers are closed");
    tfr_job *first = NULL;
    for (Py_ssize_t i = PyTuple_Size(jobs); i--;) {
        tfr_job *job = tfr_job_lent(PyTuple_GetItem(jobs, i));
        if (!job) return drop(first), NULL;
        job->quiet = quiet, job->next = first, first = job;
    }
    int error = tfr_workers_submit(self->workers, first, urgent);
    if (!error) Py_RETURN_NONE;
    drop(first);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *finished(Workers *self, PyObject *Py_UNUSED(nothing)) {
    PyObject *list = PyList_New(0);
    tfr_job *jobs = list ? tfr_workers_finished(self->workers) : NULL;
    for (tfr_job *job = jobs; job && list; job = job->next)
        if (PyList_Append(list, tfr_job_object(job))) Py_CLEAR(list);
    drop(jobs);
    return list;
}

static PyObject *stuck(Workers *self, PyObject *seconds) {
    double patience = PyFloat_AsDouble(seconds);
    if (PyErr_Occurred()) return NULL;
    tfr_job *job = self->closed ? NULL : tfr_workers_stuck(self->workers, patience);
    return Py_NewRef(job ? tfr_job_object(job) : Py_None);
}

static PyObject *keep_off(Workers *self, PyObject *args) {
    int wanted, quiet, wake;
    if (!PyArg_ParseTuple(args, "ppp", &wanted, &quiet, &wake)) return NULL;
    return PyLong_FromLong(getpid() == self->process ? tfr_workers_keep_off(self->workers, wanted, quiet, wake) : -1);
}

static PyObject *descriptor(Workers *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(tfr_workers_descriptor(self->workers));
}

/* A job that is still running keeps its reference for good, and with it all that its thread may touch. */
static PyObject *close_workers(Workers *self, PyObject *seconds) {
    double patience = PyFloat_AsDouble(seconds);
    if (PyErr_Occurred()) return NULL;
    self->closed = true;
    Py_BEGIN_ALLOW_THREADS
    tfr_workers_close(self->workers, patience > 0 ? patience : 0);
    Py_END_ALLOW_THREADS
    drop(tfr_workers_finished(self->workers));
    Py_RETURN_NONE;
}

static void free_workers(Workers *self) {
    if (self->workers && getpid() == self->process) {
        tfr_workers_close(self->workers, 0);
        drop(tfr_workers_finished(self->workers));
        tfr_workers_free(self->workers);
    }
    tfr_free_object((PyObject *)self);
}

int tfr_add_workers_type(PyObject *module) {
    static PyMethodDef methods[] = {
        {"submit", (PyCFunction)submit, METH_VARARGS, NULL},
        {"finished", (PyCFunction)finished, METH_NOARGS, NULL},
        {"stuck", (PyCFunction)stuck, METH_O, NULL},
        {"keep_off", (PyCFunction)keep_off, METH_VARARGS, NULL},
        {"fileno", (PyCFunction)descriptor, METH_NOARGS, NULL},
        {"close", (PyCFunction)close_workers, METH_O, NULL},
        {NULL, NULL, 0, NULL},
    };
    static PyType_Slot slots[] = {{Py_tp_new, new_workers}, {Py_tp_dealloc, free_workers}, {Py_tp_methods, methods}, {0, NULL}};
    static PyType_Spec spec = {"aiotfrec._native.kernels.Workers", sizeof(Workers), 0, Py_TPFLAGS_DEFAULT, slots};
    static PyTypeObject *type;
    return tfr_add_type(module, &spec, &type);
}
