class Records:
    plan=None; choices={}; schedules={}
    def for_compilation(self,c): return self
