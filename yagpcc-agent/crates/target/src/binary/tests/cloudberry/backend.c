/* libpostgres.so. Each function uses its variables as the server's does. */
#include <stdbool.h>
#include <stdio.h>

int gp_session_id;
int Gp_max_packet_size = 8192;
bool pgstat_track_activities;
char *debug_query_string;
void *CurrentMotionIPCLayer;

static volatile long *MyBEEntry;
static void *unnamed_stmt_psrc;

void set_up(long *entry, void *plan) {
    MyBEEntry = entry;
    unnamed_stmt_psrc = plan;
}

/* Its first read of eight bytes is of the GOT. */
void pgstat_report_xact_timestamp(long time) {
    if (*(volatile bool *) &pgstat_track_activities && *(long *volatile *) &MyBEEntry)
        MyBEEntry[2] = time;
}

void DropCachedPlan(void *plan) {
    printf("%p\n", plan);
}

void PortalRun(void) {
    puts("run");
}

void EndCommand(void) {
    puts("end");
}

/* It has one call of EndCommand too few, as if the other had been inlined. */
void PostgresMain(void) {
    void *plan = unnamed_stmt_psrc;
    if (plan) {
        unnamed_stmt_psrc = NULL;
        DropCachedPlan(plan);
    }
    PortalRun();
    EndCommand();
    PortalRun();
    puts("ready");
}

void other_caller(void) {
    EndCommand();
}

void RegisterIPCLayerImpl(void *table) {
    CurrentMotionIPCLayer = table;
}

void describe_backend(void) {
    printf("gp_session_id %p\n", &gp_session_id);
    printf("debug_query_string %p\n", &debug_query_string);
    printf("MyBEEntry %p\n", &MyBEEntry);
    printf("unnamed_stmt_psrc %p\n", &unnamed_stmt_psrc);
    printf("PortalRun %p\n", PortalRun);
}
