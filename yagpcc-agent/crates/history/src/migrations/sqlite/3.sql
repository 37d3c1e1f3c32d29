-- Version 3: the highest figures of each second.

create table peaks (
    second integer primary key,
    most_elapsed_ns bigint,
    most_cpu_ns bigint,
    most_rchar_bytes bigint,
    most_wchar_bytes bigint,
    most_spill_bytes bigint,
    most_rows_count bigint
);

insert into peaks select statements.ended / 1000000 * 1000000, max(elapsed_ns), max(cpu_ns), max(rchar_bytes),
    max(wchar_bytes), max(spill_bytes), max(rows_count) from statements group by 1;

create trigger statement_peaked after insert on statements begin
    insert into peaks values (new.ended / 1000000 * 1000000, new.elapsed_ns, new.cpu_ns, new.rchar_bytes,
        new.wchar_bytes, new.spill_bytes, new.rows_count) on conflict do update set most_elapsed_ns =
        max(most_elapsed_ns, new.elapsed_ns), most_cpu_ns = max(most_cpu_ns, new.cpu_ns), most_rchar_bytes =
        max(most_rchar_bytes, new.rchar_bytes), most_wchar_bytes = max(most_wchar_bytes, new.wchar_bytes),
        most_spill_bytes = max(most_spill_bytes, new.spill_bytes), most_rows_count = max(most_rows_count,
        new.rows_count);
end;
