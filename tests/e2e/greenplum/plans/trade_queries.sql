-- A query on trade.sql for each of the 22 in the TPC-H benchmark, with the same joins, subqueries and aggregates.

select i_flag, i_carrier, sum(i_count), sum(i_price * (1 - i_discount)), avg(i_price), count(*)
from item where i_shipped <= '1998-09-01' group by 1, 2 order by 1, 2;

select s_balance, s_name, n_name, p
from part join stock on k_part = p join supplier on s = k_supplier join nation on n = s_nation join region on r = n_region
where p_size = 15 and p_type like '%4' and r_name = 'region 3' and k_cost = (
    select min(k_cost)
    from stock join supplier on s = k_supplier join nation on n = s_nation join region on r = n_region
    where k_part = p and r_name = 'region 3')
order by 1 desc, 3, 2, 4 limit 100;

select o, sum(i_price * (1 - i_discount)), o_day
from customer join orders on o_customer = c join item on i_order = o
where c_market = 'segment 1' and o_day < '1995-03-15' and i_shipped > '1995-03-15'
group by o, o_day order by 2 desc, 3 limit 10;

select o_priority, count(*) from orders
where o_day between '1993-07-01' and '1993-09-30' and exists (select 1 from item where i_order = o and i_due < i_arrived)
group by 1 order by 1;

select n_name, sum(i_price * (1 - i_discount))
from customer join orders on o_customer = c join item on i_order = o
    join supplier on s = i_supplier and s_nation = c_nation join nation on n = s_nation join region on r = n_region
where r_name = 'region 2' and o_day between '1994-01-01' and '1994-12-31' group by 1 order by 2 desc;

select sum(i_price * i_discount) from item
where i_shipped between '1994-01-01' and '1994-12-31' and i_discount between 0.05 and 0.07 and i_count < 24;

select seller.n_name, buyer.n_name, extract(year from i_shipped), sum(i_price)
from supplier join item on i_supplier = s join orders on o = i_order join customer on c = o_customer
    join nation seller on seller.n = s_nation join nation buyer on buyer.n = c_nation
where (seller.n, buyer.n) in ((6, 7), (7, 6)) and i_shipped between '1995-01-01' and '1996-12-31'
group by 1, 2, 3 order by 1, 2, 3;

select extract(year from o_day), sum(case when seller.n_name = 'nation 2' then i_price else 0 end) / sum(i_price)
from part join item on i_part = p join supplier on s = i_supplier join orders on o = i_order join customer on c = o_customer
    join nation buyer on buyer.n = c_nation join region on r = buyer.n_region join nation seller on seller.n = s_nation
where r_name = 'region 1' and p_type = 'type 9' and o_day between '1995-01-01' and '1996-12-31' group by 1 order by 1;

select n_name, extract(year from o_day), sum(i_price - k_cost * i_count)
from part join item on i_part = p join supplier on s = i_supplier join stock on (k_part, k_supplier) = (i_part, i_supplier)
    join orders on o = i_order join nation on n = s_nation
where p_name like '%ab%' group by 1, 2 order by 1, 2 desc;

select c, c_name, sum(i_price * (1 - i_discount)), n_name
from customer join orders on o_customer = c join item on i_order = o join nation on n = c_nation
where o_day between '1993-10-01' and '1993-12-31' and i_flag = 'R' group by c, c_name, n_name order by 3 desc limit 20;

select k_part, sum(k_cost * k_count)
from stock join supplier on s = k_supplier join nation on n = s_nation where n_name = 'nation 7'
group by 1 having sum(k_cost * k_count) > (
    select sum(k_cost * k_count) / 10000
    from stock join supplier on s = k_supplier join nation on n = s_nation where n_name = 'nation 7')
order by 2 desc;

select i_carrier, sum((o_priority < 'priority 2')::int), sum((o_priority >= 'priority 2')::int)
from orders join item on i_order = o
where i_carrier in ('carrier 1', 'carrier 2') and i_due < i_arrived and i_arrived between '1994-01-01' and '1994-12-31'
group by 1 order by 1;

select placed, count(*)
from (select c, count(o) as placed from customer left join orders on o_customer = c and o_note not like '%a%b%c%' group by c) each
group by 1 order by 2 desc, 1 desc;

select 100 * sum(case when p_type like 'type 1%' then i_price else 0 end) / sum(i_price)
from item join part on p = i_part where i_shipped between '1995-09-01' and '1995-09-30';

with income as (
    select i_supplier, sum(i_price) as total from item where i_shipped between '1996-01-01' and '1996-03-31' group by 1)
select s, s_name, total from supplier join income on i_supplier = s where total = (select max(total) from income) order by 1;

select p_brand, p_type, p_size, count(distinct k_supplier)
from stock join part on p = k_part
where p_brand <> 'brand 5' and p_size in (3, 9, 14, 49) and k_supplier not in (select s from supplier where s_note like '%aa%')
group by 1, 2, 3 order by 4 desc, 1, 2, 3;

select sum(i_price) / 7 from item join part on p = i_part
where p_brand = 'brand 23' and p_box = 'box 3' and i_count < (select avg(i_count) / 5 from item where i_part = p);

select c_name, o, o_day, o_price, sum(i_count)
from customer join orders on o_customer = c join item on i_order = o
where o in (select i_order from item group by 1 having sum(i_count) > 180)
group by 1, 2, 3, 4 order by 4 desc, 3 limit 100;

select sum(i_price * (1 - i_discount)) from item, part
where (p = i_part and p_brand = 'brand 12' and i_count between 1 and 11 and p_size <= 5)
    or (p = i_part and p_brand = 'brand 23' and i_count between 10 and 20 and p_size <= 10)
    or (p = i_part and p_brand = 'brand 4' and i_count between 20 and 30 and p_size <= 15);

select s_name from supplier join nation on n = s_nation
where n_name = 'nation 3' and s in (
    select k_supplier from stock
    where k_part in (select p from part where p_name like 'f%') and k_count > (
        select sum(i_count) / 2 from item
        where (i_part, i_supplier) = (k_part, k_supplier) and i_shipped between '1994-01-01' and '1994-12-31'))
order by 1;

select s_name, count(*)
from supplier join item late on late.i_supplier = s join orders on o = late.i_order join nation on n = s_nation
where o_state = 'F' and late.i_arrived > late.i_due and n_name = 'nation 20'
    and exists (select 1 from item other where other.i_order = late.i_order and other.i_supplier <> late.i_supplier)
    and not exists (
        select 1 from item other
        where other.i_order = late.i_order and other.i_supplier <> late.i_supplier and other.i_arrived > other.i_due)
group by 1 order by 2 desc, 1 limit 100;

select left(c_phone, 2), count(*), sum(c_balance) from customer
where left(c_phone, 2) in ('13', '17', '23', '31')
    and c_balance > (select avg(c_balance) from customer where c_balance > 0 and left(c_phone, 2) in ('13', '17', '23', '31'))
    and not exists (select 1 from orders where o_customer = c)
group by 1 order by 1;
