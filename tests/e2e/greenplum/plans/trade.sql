-- Made-up tables with the keys and the proportions of the TPC-H benchmark's, in each of Greenplum's kinds of storage.

create table region as select r, 'region ' || r as r_name from generate_series(0, 4) r distributed replicated;

create table nation as
select n, n % 5 as n_region, 'nation ' || n as n_name from generate_series(0, 24) n distributed replicated;

create table supplier as
select s, s % 25 as s_nation, 'supplier ' || s as s_name, (s * 37 % 9000)::numeric as s_balance, md5(s::text) as s_note
from generate_series(1, 100) s distributed by (s);

create table customer as
select c, c % 25 as c_nation, 'customer ' || c as c_name, (c * 53 % 9000)::numeric as c_balance,
    'segment ' || c % 5 as c_market, (10 + c % 25)::text || '-' || c as c_phone
from generate_series(1, 1500) c distributed by (c);

create table part as
select p, md5(p::text) as p_name, 'brand ' || p % 25 as p_brand, 'type ' || p % 150 as p_type, 1 + p % 50 as p_size,
    'box ' || p % 40 as p_box
from generate_series(1, 2000) p distributed by (p);

create table stock with (appendonly = true) as
select 1 + k / 4 as k_part, 1 + k % 100 as k_supplier, k % 9999 as k_count, (1 + k % 1000)::numeric as k_cost
from generate_series(0, 7999) k distributed by (k_part);

create table orders (o int, o_customer int, o_day date, o_price numeric, o_priority text, o_state text, o_note text)
with (appendonly = true) distributed by (o)
partition by range (o_day) (start (date '1992-01-01') end (date '1999-01-01') every (interval '1 year'));

insert into orders
select o, 1 + o % 1000, date '1992-01-01' + o % 2400, o % 5000, 'priority ' || o % 5, chr(70 + o % 3), md5(o::text)
from generate_series(1, 15000) o;

create table item (
    i_order int, i_part int, i_supplier int, i_count numeric, i_price numeric, i_discount numeric, i_flag text,
    i_shipped date, i_due date, i_arrived date, i_carrier text
) with (appendonly = true, orientation = column) distributed by (i_order)
partition by range (i_shipped) (start (date '1992-01-01') end (date '1999-01-01') every (interval '1 year'));

insert into item
select 1 + i / 4, 1 + i % 2000, 1 + i % 97, 1 + i % 50, i % 9000, i % 11 / 100.0, chr(80 + i % 3),
    date '1992-01-01' + i % 2500, date '1992-01-15' + i % 2500, date '1992-01-01' + i % 2500 + i % 30, 'carrier ' || i % 7
from generate_series(0, 59999) i;

analyze;
