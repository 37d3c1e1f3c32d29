/* Runs the main function of libpostgres.so, which is a position-independent postgres under another name. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

/*
 * The program has its own copies of some of the C library's variables. The loader fills such copies in an
 * executable only.
 */
static void fill(const char *name, size_t size) {
    void *libc = dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD);
    memcpy(dlsym(RTLD_DEFAULT, name), dlsym(libc, name), size);
}

int main(int argc, char **argv) {
    int (*server_main)(int, char **) = dlsym(RTLD_NEXT, "main");
    fill("stdin", sizeof(void *));
    fill("stdout", sizeof(void *));
    fill("stderr", sizeof(void *));
    fill("optind", sizeof(int));
    fill("opterr", sizeof(int));
    return server_main(argc, argv);
}
