create table payments (cents integer);
-- one row for each share of a payment
create table shares (cents integer);
