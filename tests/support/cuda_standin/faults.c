/* What tests inject, and the log of calls. */
#include "standin.h"
#include <sys/syscall.h>
#include <unistd.h>

static void log_call(const char *function) {
    const char *path = getenv("STANDIN_LOG");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (!log) return;
    fprintf(log, "%s\n", function);
    fclose(log);
}

/* The status in the variable FAIL_<function>. Autograd runs a GPU's backward pass on a thread of its own. */
int injected(const char *function) {
    char name[128];
    log_call(function);
    int in_backward = syscall(SYS_gettid) != getpid();
    if (getenv("STANDIN_BACKWARD_ONLY") && !in_backward) return SUCCESS;
    snprintf(name, sizeof name, "FAIL_%s", function);
    return setting(name, SUCCESS);
}

/* After a kernel's assertion has failed, every call on the context fails. */
int context_error(void) { return getenv("STANDIN_ASSERTED") ? DEVICE_ASSERT : SUCCESS; }
