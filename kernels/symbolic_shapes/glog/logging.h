// Paddle's dim_expr.h includes glog, which its wheels leave out, and uses nothing of it.
#pragma once
