/* The executable. It says where everything is, and then waits for the end of its input. */
#include <dlfcn.h>
#include <stdio.h>

/* Naming it here gives the executable a copy, which the library then uses too. */
extern int gp_session_id;
extern void describe_backend(void);

int main(int argc, char **argv) {
    void (*init)(void) = dlsym(dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL), "_PG_init");
    gp_session_id = 7;
    init();
    describe_backend();
    puts("");
    fflush(stdout);
    return getchar() == EOF ? 0 : argc;
}
