# A separate library, because the store needs SQLite and the engine has no dependencies.
pkg_check_modules(SQLITE REQUIRED IMPORTED_TARGET sqlite3>=3.35)
convd_list_sources(sources .)
add_library(convd_tuning STATIC ${sources})
target_link_libraries(convd_tuning PUBLIC convd_engine PRIVATE PkgConfig::SQLITE)
