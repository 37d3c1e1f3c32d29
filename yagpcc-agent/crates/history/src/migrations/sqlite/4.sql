-- Version 4: tiers, and the records that the database refused.
-- It is only applied to empty tables: see 4_set_aside.sql.

create table rejected (
    rejected_at bigint,
    table_name text,
    tmid bigint,
    ssid bigint,
    ccnt bigint,
    reason text,
    content text
);

create table thinned (complete_since bigint);
insert into thinned values (0);
alter table texts add column tier bigint not null default 2;
drop index texts_by_need;
create index texts_by_tier on texts (tier, needed_until);
alter table statements add column tier bigint generated always as (case when histogram is not null or
    elapsed_ns < 100000000 then 0 when status = 'done' then 2 else 1 end) virtual;
create index statements_by_tier on statements (tier, ended) where tier < 2;
create table tiers (tier integer primary key, bytes bigint);
insert into tiers values (0, 0), (1, 0), (2, 0);

create trigger statement_counted after insert on statements begin
    update tiers set bytes = bytes + 350 * (1 + (select count(*) from slices where (ended, tmid, ssid, ccnt) =
        (new.ended, new.tmid, new.ssid, new.ccnt))) where tier = new.tier;
end;

create trigger statement_uncounted before delete on statements begin
    update tiers set bytes = bytes - 350 * (1 + (select count(*) from slices where (ended, tmid, ssid, ccnt) =
        (old.ended, old.tmid, old.ssid, old.ccnt))) where tier = old.tier;
end;

create trigger session_counted after insert on sessions begin
    update tiers set bytes = bytes + 350 where tier = 0;
end;

create trigger session_uncounted after delete on sessions begin
    update tiers set bytes = bytes - 350 where tier = 0;
end;

create trigger text_counted after insert on texts begin
    update tiers set bytes = bytes + (50 + coalesce(length(cast(new.text as blob)), 0)) where tier = new.tier;
end;

create trigger text_uncounted after delete on texts begin
    update tiers set bytes = bytes - (50 + coalesce(length(cast(old.text as blob)), 0)) where tier = old.tier;
end;

create trigger text_recounted after update on texts when new.tier <> old.tier begin
    update tiers set bytes = bytes - (50 + coalesce(length(cast(old.text as blob)), 0)) where tier = old.tier;
    update tiers set bytes = bytes + (50 + coalesce(length(cast(new.text as blob)), 0)) where tier = new.tier;
end;
