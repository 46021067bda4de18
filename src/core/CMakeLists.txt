pergola_layer(core USES fmt::fmt spdlog::spdlog Threads::Threads)
