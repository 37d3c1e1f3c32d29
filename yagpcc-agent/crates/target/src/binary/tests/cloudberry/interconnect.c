/* interconnect.so. Its structs have the members that matter at the offsets that Cloudberry gives them. */
#include <stddef.h>
#include <stdio.h>

#define NOT_INLINED __attribute__((noinline))

extern int Gp_max_packet_size;
extern void RegisterIPCLayerImpl(void *table);

struct handle {
    void *transport, *callback, *owner;
    struct handle *next, *previous;
};

struct table {
    int type;
    const char *name;
    void *max_chunk_size, *others[5], *teardown, *more[9], *active_connections;
};

static struct handle *handles;
static struct {
    long sums[6];
    unsigned active, rest[10];
} statistics;

void open_one(struct handle *handle) {
    handle->next = handles;
    handles = handle;
    statistics.active++;
}

NOT_INLINED struct handle *find_handle(void *transport) {
    struct handle *handle = handles;
    while (handle && handle->transport != transport)
        handle = handle->next;
    return handle;
}

void tear_down_udp(void *transport) {
    printf("udp %p\n", find_handle(transport));
}

void tear_down_tcp(void *transport) {
    printf("tcp %p\n", find_handle(transport));
}

int max_udp_chunk(void) {
    return Gp_max_packet_size - HEADER_SIZE - 4;
}

int max_tcp_chunk(void) {
    return Gp_max_packet_size - 4 - 4;
}

unsigned count_active(void) {
    return statistics.active;
}

#define OTHERS {open_one, open_one, open_one, open_one, open_one}
struct table tcp = {0, "tcp", max_tcp_chunk, OTHERS, tear_down_tcp};
struct table udp = {1, "udpifc", max_udp_chunk, OTHERS, tear_down_udp, OTHERS, count_active};
struct table proxy = {2, "proxy", max_tcp_chunk, OTHERS, tear_down_tcp};

__attribute__((visibility("default"))) void _PG_init(void) {
    RegisterIPCLayerImpl(&tcp);
    RegisterIPCLayerImpl(&proxy);
    RegisterIPCLayerImpl(&udp);
    printf("tcp %p\nudp %p\nproxy %p\n", &tcp, &udp, &proxy);
    printf("tear_down_udp %p\ntear_down_tcp %p\n", tear_down_udp, tear_down_tcp);
    printf("handles %p\nnext %#zx\n", &handles, offsetof(struct handle, next));
    printf("statistics %p\n", &statistics);
}
